"""Printing a command's result, as JSON or as text."""

import msgspec

from sublet.console import wants_json


def show(data: object, flag: bool, view: str = "") -> None:
    """Print a result, as JSON if `flag` or SUBLET_JSON asks. Where it has several text forms, `view` picks one."""
    if wants_json(flag):
        print(msgspec.json.format(msgspec.json.encode(data)).decode())
    else:
        from sublet_cli.render import by_type

        by_type.show(data, view)
