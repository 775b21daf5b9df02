"""What the executor tells its watchers about each lease: logs, metrics and spans."""

import logging
from typing import get_args

from prometheus_client import Counter, Gauge, Histogram

from sublet.contracts.base import trace_id
from sublet.contracts.leases import Grant, LeaseEnded, LeaseReturned, LeaseStarted, OwnerSignal
from sublet.telemetry import tracing
from sublet.telemetry.metrics import SECONDS_BUCKETS
from sublet_executor.core.lease import PULSE_EPOCH, Contain, Effect, HandedBack, Kill, Terminate
from sublet_executor.core.node import NodeState

log = logging.getLogger(__name__)

_HANDBACK = Histogram(
    "sublet_handback_seconds",
    "From an owner's signal until a lease's processes were gone and its memory was back",
    ["signal"],
    buckets=SECONDS_BUCKETS,
)
_ENDED = Counter("sublet_leases_ended", "Leases that ended", ["status", "reason"])


class _Times:
    def __init__(self, grant: Grant, granted_at: float) -> None:
        self.grant = grant
        self.granted_at = granted_at
        self.stopped_at: float | None = None
        self.ended_at: float | None = None


class Telemetry:
    def __init__(self, name: str, node: NodeState, tracer: tracing.Tracer) -> None:
        self._name = name
        self._tracer = tracer
        self._times: dict[str, _Times] = {}
        # Each lease's place in its job's trace.
        self.traceparents: dict[str, str] = {}
        for signal in get_args(OwnerSignal):  # Prometheus sees no increase in a series that starts at 1
            _HANDBACK.labels(signal)
        Gauge("sublet_leases", "Leases that hold GPUs").set_function(lambda: len(node.leases))
        Gauge("sublet_claims", "Claims in force").set_function(lambda: len(node.claims))
        Gauge("sublet_stuck_leases", "Leases whose guest or memory will not go").set_function(
            lambda: sum(lease.stuck for lease in list(node.leases.values()))
        )

    def note(self, effect: Effect, at: float) -> None:
        match effect:
            case Contain(grant):
                self._times[grant.lease_id] = _Times(grant, at)
            case LeaseStarted(lease_id=lease_id):
                self._span("start", lease_id, self._times[lease_id].granted_at, at)
            case Kill(lease_id) | Terminate(lease_id):
                times = self._times[lease_id]
                times.stopped_at = times.stopped_at or at
            case LeaseEnded():
                self._ended(effect, at)
            case LeaseReturned(lease_id=lease_id, handback_seconds=seconds):
                began = self._times[lease_id].ended_at or at
                self._span("memory returned", lease_id, began, at, handback_seconds=seconds)
                del self._times[lease_id], self.traceparents[lease_id]
            case HandedBack(signal, seconds):
                _HANDBACK.labels(signal).observe(seconds)

    def _is_pulse(self, lease_id: str) -> bool:
        """The sensor tells of those."""
        return lease_id in self._times and self._times[lease_id].grant.epoch == PULSE_EPOCH

    def _ended(self, outcome: LeaseEnded, at: float) -> None:
        lease_id = outcome.lease_id
        if self._is_pulse(lease_id):
            return
        _ENDED.labels(outcome.status, outcome.reason).inc()
        fields = {"lease_id": lease_id, "status": outcome.status, "reason": outcome.reason}
        if times := self._times.get(lease_id):
            times.ended_at = at
            fields |= {
                "job_id": times.grant.launch.job_id,
                "trace_id": trace_id(self.traceparents[lease_id]),
            }
            if times.stopped_at and outcome.started_at:
                name = "eviction" if outcome.status == "preempted" else "stop"
                self._span(
                    name, lease_id, times.stopped_at, at, reason=outcome.reason, signal=outcome.owner_signal
                )
        log.info("lease ended", extra=fields | {"detail": outcome.detail})

    def _span(
        self, name: str, lease_id: str, start: float, end: float, **attributes: str | float | None
    ) -> None:
        if self._tracer.enabled and not self._is_pulse(lease_id):
            parent = self.traceparents[lease_id]
            attributes |= {"node": self._name, "lease_id": lease_id}
            self._tracer.record(name, tracing.child(parent, name), parent, start, end, attributes)
