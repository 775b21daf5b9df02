"""What the pulse's process prints, a line at a time, so that a hang or a crash shows where it happened."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct

from sublet.contracts.base import DECODE_ERRORS, Message
from sublet.contracts.health import Conditions, Copy, Run
from sublet.contracts.sensor_link import PulseEnded


class Tried(Message, frozen=True):
    """The driver's own library was asked to start CUDA on this GPU."""

    uuid: str
    # Why no guest could work on it.
    problem: str | None


class Began(Message, frozen=True):
    """A first product has finished on this GPU, so CUDA works. Any later error is the GPU's fault."""

    uuid: str
    conditions: Conditions


class Measured(Message, frozen=True):
    uuid: str
    runs: tuple[Run, ...]


class Copying(Message, frozen=True):
    source: str
    target: str


class Copied(Message, frozen=True):
    copy: Copy


class Trouble(Message, frozen=True):
    """An error on one GPU, or in the whole pulse if `uuid` is null."""

    uuid: str | None
    error: str
    # The machine lacks something, such as a library or free memory. That says nothing about the GPU.
    blameless: bool


# The process ends itself with SIGALRM.
TIMED_OUT = 128 + 14
_KILLED = 128 + 9

Line = Tried | Began | Measured | Copying | Copied | Trouble

_decode = msgspec.json.Decoder(Line).decode


class Measurements(Struct, kw_only=True):
    """All that one process found, by UUID."""

    tried: dict[str, str | None] = {}
    conditions: dict[str, Conditions] = {}
    runs: dict[str, tuple[Run, ...]] = {}
    copies: list[Copy] = []
    # The errors of GPUs that failed under the work, and of those on which it could not be started.
    failed: dict[str, str] = {}
    not_started: dict[str, str] = {}
    # Why the other GPUs have no runs.
    stopped: str = "it was not reached"
    # An owner, an admin or a restart stopped the process.
    disturbed: bool = False

    def why_not(self, uuid: str) -> str:
        return self.tried.get(uuid) or self.not_started.get(uuid) or self.failed.get(uuid) or self.stopped


def _lines(output: str) -> Iterator[Line]:
    for text in output.splitlines():
        with suppress(*DECODE_ERRORS):  # a library may print too
            yield _decode(text)


def read(ended: PulseEnded) -> Measurements:
    lines = list(_lines(ended.output))
    # These count even after an eviction, since a pulse that is listed under another PID evicts itself.
    tried = {line.uuid: line.problem for line in lines if isinstance(line, Tried)}
    if ended.reason not in ("exited", "could_not_start", "time_limit"):
        # Times measured while an owner was arriving do not show the GPU's speed.
        word = "evicted" if ended.reason == "owner_resumed" else "stopped"
        return Measurements(tried=tried, stopped=f"{word}: {ended.detail}", disturbed=True)
    found, under_way = Measurements(tried=tried), None
    for line in lines:
        match line:
            case Tried():
                continue
            case Began(uuid=uuid):
                found.conditions[uuid] = line.conditions
            case Measured(uuid=uuid) if uuid in found.conditions:
                found.runs[uuid] = line.runs
            case Copied(copy=copy):
                found.copies.append(copy)
            case Trouble(uuid=None):
                found.stopped = line.error
            case Trouble(uuid=str(uuid), blameless=True):
                found.not_started[uuid] = line.error
            case Trouble(uuid=str(uuid)):
                found.failed[uuid] = line.error
        under_way = line
    if ended.exit_code == 0:
        return found
    timed_out = ended.exit_code == TIMED_OUT or ended.reason == "time_limit"
    last_error = ended.errors.strip().rpartition("\n")[2][-200:]
    how = "timed out" if timed_out else ended.detail + (f" ({last_error})" if last_error else "")
    found.stopped = f"its process {how} at start-up" if under_way is None else f"its process {how}"
    # SIGKILL comes from outside, as from the OOM killer, so it is not held against the GPU.
    if ended.exit_code != _KILLED:
        if isinstance(under_way, Began):
            found.failed[under_way.uuid] = f"the pulse {how} while it ran on this GPU"
        elif isinstance(under_way, Copying):
            found.copies.append(Copy(source=under_way.source, target=under_way.target, gb_per_second=None))
    return found
