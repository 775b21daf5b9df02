"""The interface of a GPU driver, real or simulated, and the values that it returns."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from sublet.contracts.health import Conditions, Vitals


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
    # None where the driver does not report it, or it was not asked for.
    utilization_pct: int | None = None
    # The rest is read from /proc, just after the driver has listed the process.
    exists: bool = True
    start_ticks: int | None = None
    program: str = ""
    uid: int | None = None
    ancestors: tuple[int, ...] = ()


class Sample(Struct, frozen=True, kw_only=True):
    """One reading of a GPU's use. A value that the hardware does not support is None."""

    processes: tuple[Process, ...] | None
    utilization_pct: int | None
    memory_total_bytes: int | None
    memory_used_bytes: int | None
    memory_free_bytes: int | None
    mig: bool = False
    compute_mode: Literal["shared", "exclusive", "prohibited"] = "shared"
    # The sensor is in a private PID namespace, so the list may silently leave processes out.
    private_pids: bool = False


class Listings(Protocol):
    """Spares the driver a listing where an earlier one will do."""

    def processes(
        self, memory_used_bytes: int | None, now: float, list_now: Callable[[], tuple[Process, ...] | None]
    ) -> tuple[Process, ...] | None: ...


class PulseDevice(NamedTuple):
    """A GPU, as the pulse's process needs it."""

    uuid: str
    pci_bus_id: str | None
    conditions: Conditions
    # Reads the clock in MHz, and NVML's bits for why it is no higher.
    clock: Callable[[], tuple[int | None, int | None]]
    cores: int | None
    pcie_gb_per_second: float | None


class Unreadable(Exception):
    """The driver gave an error. The message is the reason to show."""


class Lost(Unreadable):
    """The GPU has fallen off the bus."""


class Driver(Protocol):
    """A source of GPU readings. Any call may block for ever, so each runs in a thread that nothing waits for."""

    def open(self) -> int:
        """Attach, and count the GPUs. Raises `SubletError` if there is no driver."""

    def identify(self, index: int) -> Identity: ...

    def sample(self, index: int, per_process: bool, last: Listings | None = None) -> Sample:
        """Read a GPU's use. `per_process` asks for each process's utilization too. With no `last`, it always lists."""

    def vitals(self, index: int) -> Vitals:
        """Read a GPU's health. It raises only `Lost`, so that unreadable health never spoils a sample."""

    def detach(self) -> None:
        """Detach from every GPU. `identify` attaches to one again."""
