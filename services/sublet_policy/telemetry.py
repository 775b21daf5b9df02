"""The policy service's metrics, and a log line for each violation's start and end."""

import logging
from collections import Counter as Count
from collections.abc import Iterable

from prometheus_client import Counter, Gauge

from sublet.contracts.policies import Record, Violation
from sublet_policy.engine.evaluator import Evaluator

log = logging.getLogger(__name__)

LEADER = Gauge("sublet_policy_leader", "1 while this policy service is the one that acts")
QUERY_FAILURES = Counter("sublet_policy_query_failures", "Queries that gave no answer", ["policy"])
NOTICES = Counter("sublet_policy_notices", "Tries at telling people", ["channel", "state"])
_OUTBOX = Gauge("sublet_policy_outbox", "Violations with a notice still to be sent")
_STARTED = Counter("sublet_policy_violations", "Violations that have started", ["policy"])
_ACTIVE = Gauge("sublet_policy_active_violations", "Violations that have not ended", ["policy"])


class Telemetry:
    def __init__(self, judge: Evaluator) -> None:
        self._judge = judge
        self._active = set(judge.active)
        self._last_id = max(judge.violations, default=0)

    def note(self, stored: Iterable[Record]) -> None:
        for it in (record for record in stored if isinstance(record, Violation)):
            facts = {"violation": it.id, "policy": it.policy, "user": it.user, "host": it.host}
            if it.id > self._last_id:
                self._last_id = it.id
                self._active.add(it.id)
                _STARTED.labels(it.policy).inc()
                log.info("violation started", extra=facts | {"tier": it.tier, "reason": it.reason})
            if it.state != "active" and it.id in self._active:
                self._active.remove(it.id)
                log.info("violation ended", extra=facts | {"state": it.state, "note": it.note})
        counts = Count(it.policy for it in self._judge.active.values())
        _ACTIVE.clear()
        for name in self._judge.policies:
            _ACTIVE.labels(name).set(counts[name])
        _OUTBOX.set(len(self._judge.pending_notices))

    def close(self) -> None:
        LEADER.set(0)
        _ACTIVE.clear()
        _OUTBOX.set(0)
