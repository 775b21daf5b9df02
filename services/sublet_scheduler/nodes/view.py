"""What the scheduler believes about a node. It may be out of date, so the node checks every grant again."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from sublet.contracts.gpus import HEARTBEAT_SECONDS, Gpu, NodeReport
from sublet.contracts.health import THRESHOLD_CHECKS
from sublet.contracts.jobs import Part
from sublet.contracts.journal import Hardware, NodeRecord
from sublet.contracts.leases import Drain, ExecutorStatus, HeldLease, NodeLimits
from sublet.units import format_duration
from sublet_scheduler.jobs.requirements import NO_LIMITS, NodeKind

# A node gets no grant if its sensor or its executor has not been heard for this long.
QUIET_SECONDS = 3 * HEARTBEAT_SECONDS + 1
# The fields of a `Gpu` that are null while its node is silent.
_READINGS = (
    "utilization_pct",
    "memory_used_bytes",
    "lendable_memory_bytes",
    "idle_seconds",
    "lendable_in_seconds",
)


class NodeView:
    def __init__(self, name: str, now: float) -> None:
        self.name = name
        self.report: NodeReport | None = None
        self.report_heard_at = now
        self.status: ExecutorStatus | None = None
        self.status_heard_at = now
        # This is like `status_heard_at`, but time in which the scheduler could not listen does not count.
        self.silent_since = now
        # These four are kept in the journal, so that a job for a node that is down is not refused.
        self.hardware: tuple[Hardware, ...] = ()
        self.drains: tuple[Drain, ...] = ()
        self.cores = 0
        self.limits: NodeLimits | None = None
        # The hardware of each GPU in the last report, by its index.
        self.hardware_of: dict[int, Hardware] = {}
        # The job of each lease whose attempt is open.
        self.open_leases: dict[str, str] = {}
        # The lease on each GPU, from its grant until its memory is back.
        self.held: dict[str, str] = {}
        self.cores_held: dict[str, int] = {}
        # Open leases whose GPUs came back before their outcome was heard.
        self.returned_early: set[str] = set()
        # The users who have so many jobs saving their last files here that they get no more.
        self.busy_saving: frozenset[str] = frozenset()
        # The leases whose files the last status said were not being saved.
        self.unsaved_leases: frozenset[str] = frozenset()
        # GPUs that the node took back or refused, and when by its clock. A later report clears them.
        self.taken_back_at: dict[str, float] = {}
        # The check and the GPU's model, for each fault that rests on a threshold.
        self.failing: list[tuple[str, str | None]] = []

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.report.gpus if self.report else ()

    @property
    def record(self) -> NodeRecord:
        return NodeRecord(self.hardware, self.drains, self.cores, self.limits)

    @property
    def kind(self) -> NodeKind:
        cores_known = self.cores or (self.status and self.status.cores == 0)
        return NodeKind(self.hardware, self.limits or NO_LIMITS, self.cores if cores_known else None)

    @property
    def size(self) -> tuple[int, int]:
        """The cores that the node lends and the GPUs that it has: a layout's $CPN and $GPN."""
        return self.cores, len(self.hardware)

    def free_cores(self) -> int:
        return max(self.cores - sum(self.cores_held.values()), 0)

    def lease(self, lease_id: str) -> HeldLease | None:
        """A lease as the node's last status showed it."""
        leases = self.status.leases if self.status else ()
        return next((it for it in leases if it.lease_id == lease_id), None)

    def checks_among(self, overruled: Iterable[tuple[str, str | None]]) -> tuple[str, ...]:
        """The overruled health checks that are for a model of GPU which this node has."""
        models = {it.model for it in self.hardware}
        return tuple(sorted({check for check, model in overruled if model in models}))

    def drain_on(self, index: int) -> Drain | None:
        return next((drain for drain in self.drains if drain.covers(index)), None)

    def take_report(self, report: NodeReport, now: float) -> None:
        last = self.report
        if last and last.sensor_start_id == report.sensor_start_id and report.node_clock < last.node_clock:
            return
        self.report, self.report_heard_at = report, now
        self.taken_back_at = {uuid: at for uuid, at in self.taken_back_at.items() if at >= report.node_clock}
        faults = ((fault.check, gpu.model) for gpu in report.gpus for fault in gpu.health.faults)
        self.failing = [(check, model) for check, model in faults if check in THRESHOLD_CHECKS]
        known = dict(enumerate(self.hardware))
        self.hardware_of = {
            gpu.index: known.get(gpu.index, Hardware(gpu.model, None))
            if gpu.memory_total_bytes is None
            else Hardware(gpu.model, gpu.memory_total_bytes)
            for gpu in report.gpus
        }
        self.hardware = tuple(self.hardware_of.values())

    def take_status(self, status: ExecutorStatus, now: float) -> bool:
        """Take in a status. Returns False if it is older than one already heard."""
        last = self.status
        if last and last.start_id == status.start_id and status.node_clock < last.node_clock:
            return False
        if last and last.start_id != status.start_id:  # after a reboot its clock starts again
            self.taken_back_at.clear()
        self.status, self.status_heard_at, self.silent_since = status, now, now
        for lease_id in self.open_leases.keys() & status.saving:
            self.free(lease_id)
        ours = {uuid: lease_id for uuid, lease_id in self.held.items() if lease_id in self.open_leases}
        self.held = {uuid: lease.lease_id for lease in status.leases for uuid in lease.gpus} | ours
        our_cores = {it: cores for it, cores in self.cores_held.items() if it in self.open_leases}
        self.cores_held = {it.lease_id: it.cores for it in status.leases if it.cores} | our_cores
        self.cores = self.cores if status.cores is None else status.cores
        self.limits = status.limits
        return True

    def open_lease(self, part: Part, job_id: str) -> None:
        self.open_leases[part.lease_id] = job_id
        self.held.update(dict.fromkeys(part.gpu_uuids, part.lease_id))
        self.cores_held[part.lease_id] = part.cores

    def free(self, lease_id: str) -> None:
        """Note that a lease's GPUs and cores are back."""
        self.returned_early.discard(lease_id)
        self.held = {uuid: holder for uuid, holder in self.held.items() if holder != lease_id}
        self.cores_held.pop(lease_id, None)

    def idle_since(self, gpu: Gpu) -> float:
        return self.report_heard_at - (gpu.idle_seconds or 0)

    def idle_seconds(self, gpu: Gpu, now: float) -> float:
        return (gpu.idle_seconds or 0) + now - self.report_heard_at

    def wait_seconds(self, gpu: Gpu, now: float) -> float:
        """What is left of the idle window. Only the sensor can say that it is over."""
        return max((gpu.lendable_in_seconds or 0) - (now - self.report_heard_at), 0.1)

    def silence(self, now: float) -> str | None:
        if (seconds := now - self.report_heard_at) > QUIET_SECONDS:
            return f"the sensor of {self.name} has been silent for {format_duration(seconds)}"
        if self.status is None or now - self.status_heard_at > QUIET_SECONDS:
            return f"the executor of {self.name} is not answering"
        return None

    def shown(self, now: float) -> Iterator[Gpu]:
        """The report, brought up to date with the time and with the scheduler's own grants."""
        silence = self.silence(now)
        for gpu in self.gpus:
            gpu = replace(gpu, node=self.name, drained=self.drain_on(gpu.index) is not None)
            if silence and (gpu.state != "unknown" or now - self.report_heard_at > QUIET_SECONDS):
                yield replace(gpu, state="unknown", reason=silence, **dict.fromkeys(_READINGS))
            elif gpu.idle_seconds is None:
                yield gpu
            else:
                yield self._aged(replace(gpu, idle_seconds=self.idle_seconds(gpu, now)), now)

    def _aged(self, gpu: Gpu, now: float) -> Gpu:
        lease_id = self.held.get(gpu.uuid, "")
        if job_id := self.open_leases.get(lease_id):
            return replace(
                gpu, state="leased", reason=f"lent to job {job_id}", lease_id=lease_id, job_id=job_id
            )
        if gpu.state == "idle" and gpu.lendable_in_seconds:
            wait = self.wait_seconds(gpu, now)
            return replace(gpu, lendable_in_seconds=wait, reason=f"can be lent in {format_duration(wait)}")
        if gpu.state == "harvestable" and self.status and not self.status.lending:
            return replace(gpu, reason="could be lent, but this node only observes")
        return gpu
