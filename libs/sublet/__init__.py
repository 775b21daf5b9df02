"""Sublet lends idle GPUs to other people's jobs, and gives each back the moment its owner wants it.

Owners need `claim`. Users need `Client`, `AsyncClient` or `Executor`. Names load on first use, so
that a claim never pays for importing the bus.
"""

from sublet.errors import ClaimError, JobNotFound, JobRejected, SubletError, Unreachable, WorkerFailed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sublet.client.aio import AsyncClient
    from sublet.client.sync import Client
    from sublet.contracts.gpus import Gpu
    from sublet.contracts.jobs import Job
    from sublet.futures.executor import Executor
    from sublet.owner.claim import claim
    from sublet.owner.lend import lend

__version__ = "0.2.0"
__all__ = [
    "AsyncClient",
    "ClaimError",
    "Client",
    "Executor",
    "Gpu",
    "Job",
    "JobNotFound",
    "JobRejected",
    "SubletError",
    "Unreachable",
    "WorkerFailed",
    "claim",
    "lend",
]

_HOMES = {
    "AsyncClient": "sublet.client.aio",
    "Client": "sublet.client.sync",
    "Executor": "sublet.futures.executor",
    "Gpu": "sublet.contracts.gpus",
    "Job": "sublet.contracts.jobs",
    "claim": "sublet.owner.claim",
    "lend": "sublet.owner.lend",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'sublet' has no attribute {name!r}")
    value = globals()[name] = getattr(__import__(_HOMES[name], fromlist=[name]), name)
    return value
