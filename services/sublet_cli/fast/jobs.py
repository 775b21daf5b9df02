"""`sublet jobs`. People run it often, so with no flag but `--json` it starts without the parser."""

import asyncio
from typing import Any

from sublet import console
from sublet.client.aio import AsyncClient
from sublet_cli import output

_TABLE_ROWS = 50


async def show(json: bool, limit: int | None = None, **options: Any) -> None:
    """`options` are those of `Client.jobs`."""
    cut = _TABLE_ROWS if limit is None and not console.wants_json(json) else None
    async with AsyncClient() as client:
        found = await client.jobs(limit=cut + 1 if cut else limit or None, **options)
    output.show(found[-cut:] if cut else found, json)
    if cut and len(found) > cut:
        console.note(f"these are the newest {cut}; --limit 0 lists them all")


def run(json: bool) -> int:
    return console.exit_code_of(lambda: asyncio.run(show(json)), console.wants_json(json))
