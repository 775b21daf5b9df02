"""`sublet top` and `sublet trace`. Each loads its view only when it is run."""

import os
import shutil
import sys
import time
from typing import Annotated

from cyclopts import Parameter

from sublet import console
from sublet.client.aio import AsyncClient
from sublet.errors import SubletError
from sublet_cli import output
from sublet_cli.commands.arguments import JsonFlag, duration
from sublet_cli.commands.jobs import JobId

_SHORTEST_INTERVAL_SECONDS = 0.1
# The size of a frame when the output is not a terminal.
_PAGE = os.terminal_size((140, 120))


async def top(
    *,
    node: Annotated[str, Parameter(metavar="PATTERN", show_default=False)] = "*",
    interval: Annotated[str, Parameter(metavar="DURATION")] = "1s",
    once: bool = False,
    json: JsonFlag = False,
) -> None:
    """Watch the GPUs and the queue, live. Press q to leave.

    It shows each GPU if they all fit. If not, it shows each node, or else each model and the unhealthy GPUs.

    Parameters
    ----------
    node
        Show only the GPUs of nodes whose names match, like gpu1 or 'rack2-*'.
    interval
        The time between readings. A large fleet or a slow scheduler is read less often.
    once
        Print one frame and exit, as it also does with --json, or when the output is not a terminal.
    """
    from sublet_cli.render import tables
    from sublet_cli.top import frame
    from sublet_cli.top.feed import Feed
    from sublet_cli.top.screen import Screen

    if (seconds := duration("--interval", interval)) < _SHORTEST_INTERVAL_SECONDS:
        raise SubletError(f"--interval: {interval} is too short; give 100ms or more")
    async with AsyncClient() as client:
        feed = Feed(client, node)
        view = await feed.read()
        if node != "*" and not view.gpus:
            raise SubletError(f"--node: no node is named like {node!r}; see: sublet gpus")
        if console.wants_json(json):
            output.show(view, json)
        elif once or not sys.stdout.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
            tables.put(frame.draw(view, _width(), _PAGE.lines), _width())
        else:
            await Screen(view).follow(feed, seconds)


async def trace(id: JobId, /, *, json: JsonFlag = False) -> None:
    """Draw where a job's time went: each wait, start, run and hand-back."""
    from sublet_cli.render import job_spans, tables, waterfall

    async with AsyncClient() as client:
        life = job_spans.of(await client.job(id), time.time())
    if console.wants_json(json):
        output.show(life, json)
    else:
        tables.put(waterfall.draw(life, _width()))


def _width() -> int:
    return shutil.get_terminal_size(_PAGE).columns
