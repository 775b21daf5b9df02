"""`sublet report`: the GPU-hours that were idle, lent and wasted."""

from typing import Annotated

from cyclopts import Parameter

import sublet
from sublet import console
from sublet.errors import SubletError
from sublet_cli import output
from sublet_cli.commands.arguments import JsonFlag, duration

Since = Annotated[str, Parameter(metavar="DURATION", help="How far back to look. 30 days are kept.")]


def period(since: str) -> float:
    if not (seconds := duration("--since", since)):
        raise SubletError("--since must be longer than 0; write it like 12h or 7d")
    return seconds


async def report(
    *,
    since: Since = "7d",
    price: Annotated[float | None, Parameter(help="The price of one GPU-hour, in any currency.")] = None,
    csv: Annotated[bool, Parameter(help="Print CSV, with every hand-back.")] = False,
    json: JsonFlag = False,
) -> None:
    """Show GPU-hours idle, lent and wasted, and each hand-back. It works on a cluster that only observes."""
    seconds = period(since)
    if price is not None and not 0 <= price <= 1e9:
        raise SubletError("--price is that of one GPU-hour; write it like 2.50")
    if csv and json:
        raise SubletError("--csv and --json are two formats; give one")
    async with sublet.AsyncClient() as client:
        result = await client.report(within_seconds=seconds, price=price)
    if csv:
        from sublet.accounting.report import as_csv

        print(as_csv(result), end="")
        for note in result.notes:
            console.note(note)
    else:
        output.show(result, json)
