"""Write the manual's generated pages: `make schemas`. A test fails while one is stale."""

import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from cyclopts import App, Argument, Group

from sublet_cli import app
from tools.schemas import CHANNELS

FOLDER = Path(__file__).parent.parent / "docs"

_NOTICE = "<!-- Written by `make schemas`. Change the code, not this page. -->"
_COMMANDS = """`sublet COMMAND --help` says the same. A command with `--json` prints its data and its errors as JSON, as it
also does with `SUBLET_JSON=1`."""
_SUBJECTS = """Messages are JSON; [asyncapi.json](../schemas/asyncapi.json) has all of this for programs.
Users' subjects are as users see them: the broker [adds and strips the user's name](architecture.md#identity).
In a name, each byte other than a letter, a digit, `_` or `-` is written as `=` and two hex digits, so `a.b` is `a=2Eb`."""


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (headings, ["---"] * len(headings), *rows)
    return "\n".join("| " + " | ".join(it.replace("|", r"\|") for it in line) + " |" for line in lines)


def _children(parent: App) -> dict[str, App]:
    return {name: parent[name] for name in parent if not name.startswith("-") and parent[name].show}


def _argument(argument: Argument) -> tuple[str, str]:
    names = [name for name in argument.names if name not in argument.negatives]
    choices, default = argument.get_choices(), argument.field_info.default
    written = ", ".join(names)
    if written.startswith("-") and not argument.is_flag():
        written += f" {argument.parameter.metavar or names[0].rpartition('-')[2].upper()}"
    text = [" ".join((argument.parameter.help or "").split())]
    if choices:
        text.append(f"One of {', '.join(f'`{it}`' for it in choices)}.")
    if argument.required and written.startswith("-"):
        text.append("Required.")
    if default and default is not inspect.Parameter.empty:
        text.append(f"Default: `{default}`.")
    return f"`{written}`", " ".join(text).strip()


def _command(path: str, command: App, listed: dict[tuple[tuple[str, str], ...], str]) -> Iterator[str]:
    """The section of one command. `listed` has the tables that are on the page already."""
    shown = command.assemble_argument_collection(parse_docstring=True) if command.default_command else []
    every = [_argument(it) for it in shown if it.show]
    rows = tuple(it for it in every if not it[0].startswith("`--json"))
    yield f"### {path}"
    text = re.split(r"\n\s*Parameters\n\s*-+\n", inspect.cleandoc(command.help))[0].strip()
    yield text
    if len(rows) < len(every):
        yield "Takes `--json`."
    if len(rows) > 3 and rows in listed:
        yield f"Its arguments are those of `{listed[rows]}`."
    elif rows:
        listed[rows] = path
        yield _table(["Argument", "Meaning"], rows)
    for name, child in _children(command).items():
        yield from _command(f"{path} {name}", child, listed)


def _title(command: App) -> str:
    (group,) = command.group if isinstance(command.group, tuple) else (command.group,)
    return group.name if isinstance(group, Group) else str(group)


def _commands() -> Iterator[str]:
    yield from ("# Commands", _NOTICE, _COMMANDS)
    listed: dict[tuple[tuple[str, str], ...], str] = {}
    for title, commands in groupby(_children(app.build()).items(), key=lambda it: _title(it[1])):
        yield f"## {title}"
        for name, command in commands:
            yield from _command(f"sublet {name}", command, listed)


def _subjects() -> Iterator[str]:
    def link(message: str | None) -> str:
        return f"[{message}](../schemas/{message}.json)" if message else ""

    yield from ("# Subjects", _NOTICE, _SUBJECTS)
    rows = ([f"`{it.address}`", it.description, link(it.message), link(it.reply)] for it in CHANNELS.values())
    yield _table(["Subject", "Carries", "Message", "Reply"], rows)


def generate() -> dict[str, str]:
    """The text of each page, by name."""
    pages = {"commands.md": _commands(), "subjects.md": _subjects()}
    return {name: "\n\n".join(parts) + "\n" for name, parts in pages.items()}


if __name__ == "__main__":
    for file_name, page in generate().items():
        (FOLDER / file_name).write_text(page)
