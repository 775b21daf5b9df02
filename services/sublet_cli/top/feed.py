"""Reading the fleet and the queue again and again, without keeping the scheduler busy."""

from fnmatch import fnmatchcase
from time import monotonic, time

from sublet.client.aio import AsyncClient
from sublet.contracts.cli_output import Overview
from sublet.contracts.gpus import Gpu

_JOBS = 50
_REST_FACTOR = 20
_LONGEST_REST_SECONDS = 30.0
_GPUS_PER_SECOND = 1000


def rest_seconds(took: float, gpus: int = 0) -> float:
    """The least pause after a reading. It grows with the fleet, and when the scheduler is slow."""
    return min(max(took * _REST_FACTOR, gpus / _GPUS_PER_SECOND), _LONGEST_REST_SECONDS)


class Feed:
    """The GPUs cost far more to list than the jobs, so they keep a pace of their own."""

    def __init__(self, client: AsyncClient, nodes: str) -> None:
        self._client = client
        self._nodes = nodes
        self._gpus: tuple[Gpu, ...] = ()
        self._gpus_due = 0.0
        self.rest = 0.0

    async def read(self) -> Overview:
        due, self._gpus_due, self.rest = self._gpus_due, 0.0, 0.0  # after a failure, all is read anew
        began = monotonic()
        running = await self._client.jobs(states=["running"], limit=_JOBS + 1)
        queued = await self._client.jobs(states=["queued"], limit=_JOBS + 1)
        listed = monotonic()
        if listed >= due:
            gpus = await self._client.gpus()
            due = monotonic() + rest_seconds(monotonic() - listed, len(gpus))
            self._gpus = tuple(it for it in gpus if fnmatchcase(it.node, self._nodes))
        self._gpus_due, self.rest = due, rest_seconds(listed - began)
        return Overview(
            at=time(),
            gpus=self._gpus,
            running=tuple(running[-_JOBS:]),
            queued=tuple(queued[-_JOBS:]),
            more_running=len(running) > _JOBS,
            more_queued=len(queued) > _JOBS,
        )
