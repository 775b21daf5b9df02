"""What the pulse's process prints, a line at a time, so that a hang or a crash shows where it happened."""

from contextlib import suppress

import msgspec
from msgspec import Struct

from sublet.contracts.base import DECODE_ERRORS, Message
from sublet.contracts.health import Conditions, Copy, Run
from sublet.contracts.sensor_link import PulseEnded


class Began(Message, frozen=True):
    """A first product has finished, so CUDA works here. Whatever goes wrong now is this GPU's doing."""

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
    """With one GPU, or with no `uuid` the whole pulse."""

    uuid: str | None
    error: str
    # The machine lacks something, such as a library or free memory. That says nothing about the GPU.
    blameless: bool


# The process ends itself with SIGALRM.
TIMED_OUT = 128 + 14
_KILLED = 128 + 9

Line = Began | Measured | Copying | Copied | Trouble

_decode = msgspec.json.Decoder(Line).decode


class Measurements(Struct, kw_only=True):
    """All that one process found, by UUID."""

    conditions: dict[str, Conditions] = {}
    runs: dict[str, tuple[Run, ...]] = {}
    copies: list[Copy] = []
    # GPUs that failed under the work, and those that it could not be put on.
    broke: dict[str, str] = {}
    unable: dict[str, str] = {}
    stopped: str = "it was not reached"
    # An owner, an admin or a restart stopped it.
    disturbed: bool = False

    def why_not(self, uuid: str) -> str:
        return self.unable.get(uuid) or self.broke.get(uuid) or self.stopped


def read(ended: PulseEnded) -> Measurements:
    if ended.reason not in ("exited", "could_not_start", "time_limit"):
        # What it measured while an owner was arriving is not the GPU's speed.
        word = "evicted" if ended.reason == "owner_resumed" else "stopped"
        return Measurements(stopped=f"{word}: {ended.detail}", disturbed=True)
    found, under_way = Measurements(), None
    for text in ended.output.splitlines():
        with suppress(*DECODE_ERRORS):  # a library may print too
            line = _decode(text)
            match line:
                case Began(uuid=uuid):
                    found.conditions[uuid] = line.conditions
                case Measured(uuid=uuid) if uuid in found.conditions:
                    found.runs[uuid] = line.runs
                case Copied(copy=copy):
                    found.copies.append(copy)
                case Trouble(uuid=None):
                    found.stopped = line.error
                case Trouble(uuid=str(uuid)):
                    (found.unable if line.blameless else found.broke)[uuid] = line.error
            under_way = line
    if ended.exit_code == 0:
        return found
    timed_out = ended.exit_code == TIMED_OUT or ended.reason == "time_limit"
    last_words = ended.errors.strip().rpartition("\n")[2][-200:]
    how = "timed out" if timed_out else ended.detail + (f" ({last_words})" if last_words else "")
    found.stopped = f"its process {how}" + " at start-up" * (under_way is None)
    # SIGKILL is somebody else's doing, such as the OOM killer's.
    if ended.exit_code != _KILLED:
        if isinstance(under_way, Began):
            found.broke[under_way.uuid] = f"the pulse {how} while it ran on this GPU"
        elif isinstance(under_way, Copying):
            found.copies.append(Copy(source=under_way.source, target=under_way.target, gb_per_second=None))
    return found
