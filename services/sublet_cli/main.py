"""The entry point. An owner waits on `sublet claim`, so that starts without loading the parser."""

import sys


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] == ["claim"]:
        from sublet_cli import claim

        if (code := claim.run_if_plain(arguments[1:])) is not None:
            sys.exit(code)

    from sublet_cli import app

    sys.exit(app.run(arguments))
