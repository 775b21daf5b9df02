"""Commands that slurmd runs."""

import sys

from cyclopts import App

from sublet import console
from sublet_cli import output
from sublet_cli.commands.arguments import ConfigFile, JsonFlag
from sublet_slurm import hooks

_DONE = {"drain": "drained", "resume": "resumed", "held_back": "not drained", "none": "left as it is"}

slurm = App(name="slurm", help="Slurm's Prolog, Epilog and HealthCheckProgram.")


@slurm.command(sort_key=0)
def prolog() -> int:
    """Claim a Slurm job's GPUs, and wait until they are empty. Exits with 0 even if Sublet is down."""
    return hooks.run("prolog")


@slurm.command(sort_key=1)
def epilog() -> int:
    """End a Slurm job's claim. Exits with 0 even if Sublet is down."""
    return hooks.run("epilog")


@slurm.command(sort_key=2)
def health_check(*, config: ConfigFile = None, json: JsonFlag = False) -> None:
    """Drain this node in Slurm while a GPU is quarantined, and resume it afterwards if Sublet drained it."""
    from sublet.config.load import load
    from sublet_slurm.health_check import check

    verdict = check(load(config, say=console.note).health.breaker_pct)
    if console.wants_json(json):
        output.show(verdict, json)
    elif verdict.action != "none" or sys.stderr.isatty():  # under slurmd, only a change is logged
        console.note(f"{verdict.node}: {_DONE[verdict.action]}: {verdict.reason}")
