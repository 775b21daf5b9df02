"""Jobs whose working folder or Python environment a node lacks, or hides from guests. Such a job goes on to other nodes."""

import re

from msgspec.structs import replace

from sublet.contracts.jobs import Attempt, Job
from sublet.contracts.leases import LeaseEnded

# Nodes of every version give one reason for all that keeps a command from starting, and tell this case by its words.
_WORDS = re.compile(
    r"(on \S+, )?((cannot enter|the node's sandbox hides) the working folder "
    r"|(?P<environment>cannot run \S+: the node( lacks|'s sandbox hides) .*your (Python )?environment))"
)
_ADVICE = ", or send your folder with: --sync ."
# A folder that so many nodes lack is most likely on the user's own machine.
_MOST_NODES = 10


def is_cause_of(ended: LeaseEnded | Attempt) -> bool:
    return ended.reason == "could_not_start" and bool(_WORDS.match(ended.detail))


def with_advice(job: Job) -> Job:
    last = job.attempts[-1]
    if job.sync or ((words := _WORDS.match(last.detail)) and words["environment"]):
        return job
    return replace(job, attempts=(*job.attempts[:-1], replace(last, detail=last.detail + _ADVICE)))


def nodes_without(job: Job) -> tuple[str, ...]:
    """The nodes on which the job has not found its folder."""
    found: list[str] = []
    for attempt in filter(is_cause_of, job.attempts):
        found += [it.node for it in attempt.parts if it.outcome and is_cause_of(it.outcome)] or [attempt.node]
    return tuple(found)


def was_sent_back(job: Job) -> bool:
    """Whether the job waits, after an attempt that did not find its folder."""
    return job.state == "queued" and bool(job.attempts) and is_cause_of(job.attempts[-1])


def has_tried_enough(job: Job) -> bool:
    return len(job.attempts) >= _MOST_NODES and all(map(is_cause_of, job.attempts))
