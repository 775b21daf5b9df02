"""For a client that submits the same job many times, as an `Executor` does its workers'."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from sublet.contracts.jobs import Submission
from sublet.contracts.snapshots import SentFolder


class SentOnce:
    """Sends each folder the first time that a submission names it, so that all those jobs run the same code."""

    def __init__(self, send: Callable[[str], Awaitable[SentFolder]]) -> None:
        self._send = send
        self._sent: dict[str, SentFolder] = {}
        self._sending = asyncio.Lock()

    async def given_to(self, submission: Submission) -> Submission:
        if not submission.sync or submission.sync.manifest:
            return submission
        async with self._sending:
            if (folder := submission.sync.folder) not in self._sent:
                self._sent[folder] = await self._send(folder)
        return replace(submission, sync=self._sent[folder])
