"""Commands that show the fleet as a whole: the web page, and the savings report."""

from typing import Annotated

from cyclopts import Parameter

import sublet
from sublet import signin, state_folder
from sublet.client.line import Line
from sublet.errors import SubletError
from sublet_cli import output
from sublet_cli.commands.arguments import JsonFlag, duration

Since = Annotated[str, Parameter(metavar="DURATION", help="How far back. 30 days are kept.")]


def period(since: str) -> float:
    if not (seconds := duration("--since", since)):
        raise SubletError("--since must be longer than 0; write it like 12h or 7d")
    return seconds


def web(
    gateway: Annotated[
        str | None, Parameter(help="A fleet's gateway, like https://sublet.example.org.")
    ] = None,
    /,
    *,
    json: JsonFlag = False,
) -> None:
    """Print a link that signs you in to the web page. On a fleet, with no gateway named, only the token.

    Keep it as secret as your credentials.
    """
    if gateway and not gateway.startswith(("http://", "https://")):
        raise SubletError(f"{gateway!r} is not a URL; write it like https://sublet.example.org")
    line = Line(None, None, None)
    if fleet := line.fleet():
        token = signin.token_of(fleet)
    else:
        connect = state_folder.connection_to_gateway(line.state)
        gateway, token = gateway or connect.gateway_url, connect.token
        if not gateway:
            raise SubletError(
                "this cluster has no web page, since gateway.listen is off; set it to an address"
            )
    link = gateway and signin.link(gateway, token)
    if output.wants_json(json):
        output.show({"url": link, "token": token}, json)
    else:
        print(link or token)


async def report(
    *,
    since: Since = "7d",
    price: Annotated[float | None, Parameter(help="Of one GPU-hour, in any currency.")] = None,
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
        from sublet.report import as_csv

        print(as_csv(result), end="")
        for note in result.notes:
            output.note(note)
    else:
        output.show(result, json)
