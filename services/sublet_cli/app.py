"""Builds the argument parser from a table of commands, and runs it."""

import importlib

from cyclopts import App, CycloptsError, Group, Parameter

from sublet import __version__, console
from sublet_cli import hangup

# By heading in `--help`, and then by module in `commands`: the commands' functions.
_COMMANDS = {
    "Run jobs": {
        "jobs": ["run", "submit", "jobs", "job", "logs", "wait", "why", "cancel", "retry", "layout"],
        "waiting_jobs": ["hold", "release", "update"],
        "files": ["get", "discard"],
    },
    "Watch": {"watch": ["top", "trace"], "completion": ["completion"]},
    "Own GPUs": {"owners": ["claim", "claims", "unclaim"], "selftest": ["selftest"], "slurm": ["slurm"]},
    "Run a cluster": {
        "cluster": ["up", "status", "gpus"],
        "fleet": ["doctor", "drain", "undrain", "backup", "restore"],
    },
    "See the whole fleet": {"web": ["web"], "report": ["report"]},
    "Plan": {"replay": ["export_trace", "replay"]},
    "Keep use fair": {"policies": ["policy", "violations", "pardon"]},
    "Check GPUs": {"health": ["health", "pulse", "pulses", "quarantine"]},
    "Run a fleet": {"fleet": ["init", "broker", "scheduler", "node", "gateway", "kube", "warden", "user"]},
    "Try it without a GPU": {"cluster": ["demo"], "owners": ["occupy"], "health": ["impair"]},
}
_ARGUMENTS = {
    **dict.fromkeys(["run", "submit", "claim"], "-- COMMAND..."),
    **dict.fromkeys(["job", "logs", "why", "retry", "trace", "unclaim"], "ID"),
    **dict.fromkeys(["wait", "update", "discard"], "IDS..."),
    **dict.fromkeys(["jobs", "cancel", "hold", "release"], "[IDS...]"),
    **dict.fromkeys(["drain", "undrain"], "NODE"),
    **dict.fromkeys(["backup", "restore", "layout"], "FILE"),
    **dict.fromkeys(["health", "pulse", "pulses"], "[NODE]"),
    "get": "ID [PATH]",
    "pardon": "ID|USER",
    "web": "[GATEWAY]",
    "impair": "FAULT",
    "completion": "SHELL",
    "replay": "TRACE",
    "export_trace": "[FILE]",
    "broker": "FOLDER",
    "occupy": "[-- COMMAND...]",
}
_HELP = """Lend idle GPUs to other people's jobs, and give each back the moment its owner wants it.

Start with `sublet up --simulate 4`, then in another terminal `sublet run -- python my.py`.
"""


def build(wanted: str = "") -> App:
    """Build the parser. If `wanted` names a command, only that command is loaded."""
    app = App(
        name="sublet",
        help=_HELP,
        version=__version__,
        default_parameter=Parameter(negative=(), show_default=_shown_default),
        result_action="return_int_as_exit_code_else_zero",
    )
    groups = {title: Group.create_ordered(title) for title in _COMMANDS}
    every = [(title, module, name) for title, by in _COMMANDS.items() for module in by for name in by[module]]
    chosen = [row for row in every if row[2] == wanted.replace("-", "_")]
    for order, (title, module, name) in enumerate(chosen or every):
        function = getattr(importlib.import_module(f"sublet_cli.commands.{module}"), name)
        usage = f"Usage: sublet {name.replace('_', '-')} [OPTIONS] {_ARGUMENTS.get(name, '')}"
        if isinstance(function, App):
            function.group, function.sort_key = (groups[title],), order
            app.command(function)
        else:
            app.command(function, group=groups[title], sort_key=order, usage=usage)
    return app


def _shown_default(default: object) -> str | None:
    return None if default is None or default is False else str(default)


def run(arguments: list[str]) -> int:
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    as_json = console.wants_json("--json" in own)

    @hangup.exit_quietly()
    def command_line() -> int | None:
        code: int | None = build(*arguments[:1])(arguments, exit_on_error=False, print_error=False)
        return code

    try:
        return console.exit_code_of(command_line, as_json)
    except CycloptsError as error:
        error.verbose = False
        command = " ".join(["sublet", *(error.command_chain or ())])
        takes_command = "COMMAND" in _ARGUMENTS.get(command.split()[-1], "") and "--" not in arguments
        advice = " Put -- before your own command." if takes_command else ""
        console.fail(f"{str(error).strip()}{advice} See: {command} --help", as_json)
        return 2
