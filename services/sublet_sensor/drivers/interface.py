"""What one look at one GPU finds, whichever driver is asked."""

from typing import Literal, Protocol

from msgspec import Struct

from sublet.contracts.health import Vitals


class Identity(Struct, frozen=True, kw_only=True):
    uuid: str
    model: str | None = None
    simulated: bool = False
    minor_number: int | None = None
    pci_bus_id: str | None = None
    serial: str | None = None
    vbios: str | None = None


class Process(Struct, frozen=True, kw_only=True):
    pid: int
    memory_bytes: int | None
    kind: Literal["compute", "graphics", "mps"] = "compute"
    # Null where it is not reported, or was not asked for.
    utilization_pct: int | None = None
    # From /proc, just after the driver listed it.
    exists: bool = True
    start_ticks: int | None = None
    program: str = ""
    uid: int | None = None
    ancestors: tuple[int, ...] = ()


class Sample(Struct, frozen=True, kw_only=True):
    """A value that the hardware does not support is None."""

    processes: tuple[Process, ...] | None
    utilization_pct: int | None
    memory_total_bytes: int | None
    memory_used_bytes: int | None
    memory_free_bytes: int | None
    mig: bool = False
    compute_mode: Literal["shared", "exclusive", "prohibited"] = "shared"
    # The sensor is in a private PID namespace, so the list may silently leave processes out.
    private_pids: bool = False


class Unreadable(Exception):
    """The driver gave an error. The message is the reason to show."""


class Lost(Unreadable):
    """The GPU has fallen off the bus."""


class Driver(Protocol):
    """Any call may block for ever, so each is made from a thread that nothing waits for."""

    def open(self) -> int:
        """Attach, and count the GPUs. Raises `SubletError` if there is no driver."""

    def identify(self, index: int) -> Identity: ...

    def sample(self, index: int, per_process: bool) -> Sample:
        """`per_process` asks for each process's utilization too."""

    def vitals(self, index: int) -> Vitals:
        """Raises only `Lost`: health that cannot be read does not blind the sensor."""

    def let_go(self) -> None:
        """Detach from every GPU. `identify` attaches to one again."""
