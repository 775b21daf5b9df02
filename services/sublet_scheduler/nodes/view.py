"""What the scheduler believes about each node. It only proposes: the node checks every grant again."""

from collections.abc import Iterator

from msgspec.structs import replace

from sublet.contracts.gpus import HEARTBEAT_SECONDS, Gpu, NodeReport
from sublet.contracts.health import THRESHOLD_CHECKS
from sublet.contracts.journal import Hardware, NodeRecord
from sublet.contracts.leases import Drain, ExecutorStatus, HeldLease, NodeLimits
from sublet.units import format_duration
from sublet_scheduler.jobs.requirements import NO_LIMITS, NodeKind

# A sensor or an executor not heard for this long is no basis for a grant.
QUIET_SECONDS = 3 * HEARTBEAT_SECONDS + 1


class NodeView:
    def __init__(self, name: str, now: float) -> None:
        self.name = name
        self.report: NodeReport | None = None
        self.report_heard_at = now
        self.status: ExecutorStatus | None = None
        self.status_heard_at = now
        # As `status_heard_at`, but time in which the scheduler could not listen does not count.
        self.silent_since = now
        # Remembered in the journal, so that a job for a node that is down is not refused.
        self.hardware: tuple[Hardware, ...] = ()
        self.drains: tuple[Drain, ...] = ()
        self.cores = 0
        self.limits: NodeLimits | None = None
        # For each GPU of the last report, by its index.
        self.hardware_of: dict[int, Hardware] = {}
        # The job of each lease whose attempt is open.
        self.open: dict[str, str] = {}
        # The lease on each GPU, from its grant until its memory is back.
        self.held: dict[str, str] = {}
        self.cores_held: dict[str, int] = {}
        self.returned_early: set[str] = set()
        # GPUs that the node took back or refused, and when by its clock. A later report clears them.
        self.doubted: dict[str, float] = {}
        # The check and the GPU's model, for each fault that rests on a threshold.
        self.failing: list[tuple[str, str | None]] = []

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.report.gpus if self.report else ()

    @property
    def version(self) -> str | None:
        """The node's version of Sublet, if its executor has said."""
        return self.status.version if self.status else None

    @property
    def record(self) -> NodeRecord:
        return NodeRecord(self.hardware, self.drains, self.cores, self.limits)

    @property
    def kind(self) -> NodeKind:
        cores_known = self.cores or (self.status and self.status.cores == 0)
        return NodeKind(self.hardware, self.limits or NO_LIMITS, self.cores if cores_known else None)

    @property
    def size(self) -> tuple[int, int]:
        """$CPN and $GPN."""
        return self.cores, len(self.hardware)

    def free_cores(self) -> int:
        return max(self.cores - sum(self.cores_held.values()), 0)

    def lease(self, lease_id: str) -> HeldLease | None:
        """As the node last told of it."""
        return (
            next((it for it in self.status.leases if it.lease_id == lease_id), None) if self.status else None
        )

    def drain_on(self, index: int) -> Drain | None:
        return next((drain for drain in self.drains if drain.covers(index)), None)

    def take_report(self, report: NodeReport, now: float) -> None:
        last = self.report
        if last and last.sensor_start_id == report.sensor_start_id and report.node_clock < last.node_clock:
            return
        self.report, self.report_heard_at = report, now
        self.doubted = {uuid: at for uuid, at in self.doubted.items() if at >= report.node_clock}
        self.failing = [
            (it.check, gpu.model)
            for gpu in report.gpus
            for it in gpu.health.faults
            if it.check in THRESHOLD_CHECKS
        ]
        known = dict(enumerate(self.hardware))
        self.hardware_of = {
            gpu.index: known.get(gpu.index, Hardware(gpu.model, None))
            if gpu.memory_total_bytes is None
            else Hardware(gpu.model, gpu.memory_total_bytes)
            for gpu in report.gpus
        }
        self.hardware = tuple(self.hardware_of.values())

    def take_status(self, status: ExecutorStatus, now: float) -> bool:
        """False for a status older than one already heard."""
        last = self.status
        if last and last.start_id == status.start_id and status.node_clock < last.node_clock:
            return False
        if last and last.start_id != status.start_id:  # after a reboot its clock starts again
            self.doubted.clear()
        self.status, self.status_heard_at, self.silent_since = status, now, now
        ours = {uuid: lease_id for uuid, lease_id in self.held.items() if lease_id in self.open}
        self.held = {uuid: lease.lease_id for lease in status.leases for uuid in lease.gpus} | ours
        our_cores = {lease_id: cores for lease_id, cores in self.cores_held.items() if lease_id in self.open}
        self.cores_held = {it.lease_id: it.cores for it in status.leases if it.cores} | our_cores
        self.cores = self.cores if status.cores is None else status.cores
        self.limits = status.limits
        return True

    def let_go(self, lease_id: str) -> None:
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
        if now - self.report_heard_at > QUIET_SECONDS:
            return (
                f"the sensor of {self.name} has been silent for {format_duration(now - self.report_heard_at)}"
            )
        if self.status is None or now - self.status_heard_at > QUIET_SECONDS:
            return f"the executor of {self.name} is not answering"
        return None

    def shown(self, now: float) -> Iterator[Gpu]:
        """The report, brought up to date with the time and with the scheduler's own grants."""
        silence = self.silence(now)
        for gpu in self.gpus:
            gpu = replace(gpu, node=self.name, drained=self.drain_on(gpu.index) is not None)
            if silence and (gpu.state != "unknown" or now - self.report_heard_at > QUIET_SECONDS):
                yield _blank(gpu, silence)
            elif gpu.idle_seconds is None:
                yield gpu
            else:
                yield self._aged(replace(gpu, idle_seconds=self.idle_seconds(gpu, now)), now)

    def _aged(self, gpu: Gpu, now: float) -> Gpu:
        lease_id = self.held.get(gpu.uuid, "")
        if job_id := self.open.get(lease_id):
            return replace(
                gpu, state="leased", reason=f"lent to job {job_id}", lease_id=lease_id, job_id=job_id
            )
        if gpu.state == "idle" and gpu.lendable_in_seconds:
            wait = self.wait_seconds(gpu, now)
            return replace(gpu, lendable_in_seconds=wait, reason=f"can be lent in {format_duration(wait)}")
        if gpu.state == "harvestable" and self.status and not self.status.lending:
            return replace(gpu, reason="could be lent, but this node only observes")
        return gpu


def _blank(gpu: Gpu, reason: str) -> Gpu:
    return replace(
        gpu,
        state="unknown",
        reason=reason,
        utilization_pct=None,
        memory_used_bytes=None,
        lendable_memory_bytes=None,
        idle_seconds=None,
        lendable_in_seconds=None,
    )
