"""What attempts used, and the last lines of their failures, as pure functions.

A running attempt's usage comes from its nodes' heartbeats, and is never stored. A record keeps the lines of only one
failure, so that it stays small.
"""

from collections.abc import Mapping
from typing import Protocol

from msgspec.structs import replace

from sublet.contracts import lease_usage
from sublet.contracts.jobs import Attempt, Job, Part
from sublet.contracts.leases import ExecutorStatus, LeaseEnded


class _Node(Protocol):
    status: ExecutorStatus | None


def of_parts(parts: tuple[Part, ...]) -> lease_usage.Usage | None:
    return lease_usage.combined([(it.outcome.usage if it.outcome else None, len(it.gpus)) for it in parts])


def so_far(job: Job, nodes: Mapping[str, _Node]) -> Job:
    """The job with the usage of its open attempt, as its nodes last reported it."""

    def of(part: Part) -> lease_usage.Usage | None:
        if part.outcome:
            return part.outcome.usage
        node = nodes.get(part.node)
        return node.status.usage.get(part.lease_id) if node and node.status else None

    attempt = job.attempts[-1]
    usage = lease_usage.combined([(of(it), len(it.gpus)) for it in attempt.leases])
    return replace(job, attempts=(*job.attempts[:-1], replace(attempt, usage=usage)))


def earlier_attempts(job: Job, outcome: LeaseEnded) -> tuple[Attempt, ...]:
    """The attempts before the last. They give up their lines if the last one's outcome has any."""
    if outcome.stderr_tail is None:
        return job.attempts[:-1]
    return tuple(replace(it, stderr_tail=None) if it.stderr_tail else it for it in job.attempts[:-1])


def with_lines_of_only(parts: tuple[Part, ...], kept: Part | None) -> tuple[Part, ...]:
    return tuple(
        replace(it, outcome=replace(it.outcome, stderr_tail=None)) if it.outcome and it is not kept else it
        for it in parts
    )
