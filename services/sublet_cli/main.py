"""The entry point. An owner waits on `sublet claim` and on Slurm's hooks, so those start without loading the parser."""

import sys


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] == ["claim"]:
        from sublet_cli import claim

        if (code := claim.run_if_plain(arguments[1:])) is not None:
            sys.exit(code)
    elif arguments in (["slurm", "prolog"], ["slurm", "epilog"]):
        from sublet_cli.slurm import hooks

        sys.exit(hooks.run(arguments[1]))

    from sublet_cli import app

    sys.exit(app.run(arguments))
