"""The entry point. Claims, Slurm's hooks and `sublet jobs` must start quickly, so they skip the parser."""

import atexit
import gc
import sys


def main() -> None:
    gc.set_threshold(10_000, 20, 100)  # collecting during imports takes a tenth of the start-up
    atexit.register(gc.freeze)  # collecting at exit takes a fifth of a command's time
    arguments = sys.argv[1:]
    if arguments[:1] == ["claim"]:
        from sublet_cli.fast import claim

        if (code := claim.run_if_plain(arguments[1:])) is not None:
            sys.exit(code)
    elif arguments in (["slurm", "prolog"], ["slurm", "epilog"]):
        from sublet_slurm import hooks

        sys.exit(hooks.run(arguments[1]))
    elif arguments in (["jobs"], ["jobs", "--json"]):
        from sublet_cli.fast import jobs

        sys.exit(jobs.run("--json" in arguments))

    from sublet_cli import app

    sys.exit(app.run(arguments))
