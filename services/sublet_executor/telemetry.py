"""The executor's logs, metrics and spans about leases."""

import logging
from typing import get_args

from prometheus_client import Counter, Gauge, Histogram

from sublet.contracts.base import trace_id
from sublet.contracts.leases import LeaseEnded, LeaseReturned, LeaseStarted, OwnerSignal
from sublet.telemetry import tracing
from sublet.telemetry.metrics import SECONDS_BUCKETS
from sublet_executor.core.lease import Effect, HandedBack, Kill, Lease, Terminate
from sublet_executor.core.node import NodeState

log = logging.getLogger(__name__)

_HANDBACK = Histogram(
    "sublet_handback_seconds",
    "From an owner's signal until a lease's processes were gone and its memory was back",
    ["signal"],
    buckets=SECONDS_BUCKETS,
)
_ENDED = Counter("sublet_leases_ended", "Leases that ended", ["status", "reason"])


def export_metrics(node: NodeState) -> None:
    for signal in get_args(OwnerSignal):  # Prometheus sees no increase in a series that starts at 1
        _HANDBACK.labels(signal)
    Gauge("sublet_leases", "Leases that hold GPUs").set_function(lambda: len(node.leases))
    Gauge("sublet_claims", "Claims in force").set_function(lambda: len(node.claims.by_id))
    Gauge("sublet_stuck_leases", "Leases whose guest or memory will not go").set_function(
        lambda: sum(lease.stuck for lease in list(node.leases.values()))
    )


def note_outcome(outcome: LeaseEnded, **more: str) -> None:
    _ENDED.labels(outcome.status, outcome.reason).inc()
    fields = {"lease_id": outcome.lease_id, "status": outcome.status, "reason": outcome.reason}
    log.info("lease ended", extra=fields | more | {"detail": outcome.detail})


class LeaseTrace:
    """The telemetry of one lease. For a pulse it records only the hand-back, since the sensor reports pulses."""

    def __init__(
        self, tracer: tracing.Tracer, node: str, lease: Lease, traceparent: str | None, at: float
    ) -> None:
        self.traceparent = traceparent or tracing.new_trace()
        self._tracer = tracer
        self._node = node
        self._lease = lease
        self._granted_at = at
        self._stopped_at: float | None = None
        self._ended_at: float | None = None

    def note(self, effect: Effect, at: float) -> None:
        match effect:
            case HandedBack(signal=signal, seconds=seconds):
                _HANDBACK.labels(signal).observe(seconds)
            case _ if self._lease.kind == "pulse":
                pass
            case LeaseStarted():
                self._span("start", self._granted_at, at)
            case Kill() | Terminate():
                self._stopped_at = self._stopped_at or at
            case LeaseEnded():
                self._ended_at = at
                if self._stopped_at and effect.started_at:
                    name = "eviction" if effect.status == "preempted" else "stop"
                    self._span(name, self._stopped_at, at, reason=effect.reason, signal=effect.owner_signal)
                job_id = self._lease.grant.launch.job_id
                note_outcome(effect, job_id=job_id, trace_id=trace_id(self.traceparent))
            case LeaseReturned(handback_seconds=handback_seconds):
                self._span("memory returned", self._ended_at or at, at, handback_seconds=handback_seconds)

    def _span(self, name: str, start: float, end: float, **attributes: str | float | None) -> None:
        if self._tracer.enabled:
            attributes |= {"node": self._node, "lease_id": self._lease.id}
            parent = self.traceparent
            self._tracer.record(name, tracing.child(parent, name), parent, start, end, attributes)
