"""Polls the GPUs and the jobs for `sublet top`, slowly enough not to keep the scheduler busy."""

from fnmatch import fnmatchcase
from time import monotonic, time

from sublet.client.aio import AsyncClient
from sublet.contracts.cli_output import Overview
from sublet.contracts.gpus import Gpu

_MAX_JOBS = 50
_PAUSE_FACTOR = 20
_MAX_PAUSE_SECONDS = 30.0
_GPUS_PER_SECOND = 1000


def pause_seconds(took: float, gpus: int = 0) -> float:
    """The shortest pause after a reading. It grows with the fleet, and when the scheduler is slow."""
    return min(max(took * _PAUSE_FACTOR, gpus / _GPUS_PER_SECOND), _MAX_PAUSE_SECONDS)


class Feed:
    """Reads an `Overview`. The GPUs cost far more to list than the jobs, so they are read less often."""

    def __init__(self, client: AsyncClient, nodes: str) -> None:
        self._client = client
        self._nodes = nodes
        self._gpus: tuple[Gpu, ...] = ()
        self._gpus_due = 0.0
        self.pause = 0.0

    async def read(self) -> Overview:
        due = self._gpus_due
        self._gpus_due = self.pause = 0.0  # after a failure, everything is read again
        began = monotonic()
        running = await self._client.jobs(states=["running"], limit=_MAX_JOBS + 1)
        queued = await self._client.jobs(states=["queued"], limit=_MAX_JOBS + 1)
        listed = monotonic()
        if listed >= due:
            gpus = await self._client.gpus()
            due = monotonic() + pause_seconds(monotonic() - listed, len(gpus))
            self._gpus = tuple(it for it in gpus if fnmatchcase(it.node, self._nodes))
        self._gpus_due, self.pause = due, pause_seconds(listed - began)
        return Overview(
            at=time(),
            gpus=self._gpus,
            running=tuple(running[-_MAX_JOBS:]),
            queued=tuple(queued[-_MAX_JOBS:]),
            more_running=len(running) > _MAX_JOBS,
            more_queued=len(queued) > _MAX_JOBS,
        )
