"""The policy service's metrics, and a log line for each violation's start and end."""

import collections
import logging
from collections.abc import Iterable

from prometheus_client import Counter, Gauge

from sublet.contracts.policies import Record, Violation
from sublet_policy.engine.evaluator import Evaluator

log = logging.getLogger(__name__)

LEADER = Gauge("sublet_policy_leader", "1 while this policy service is the one that acts")
QUERY_FAILURES = Counter("sublet_policy_query_failures", "Queries that gave no answer", ["policy"])
NOTICES = Counter("sublet_policy_notices", "Tries at telling people", ["channel", "state"])
_PENDING_NOTICES = Gauge("sublet_policy_outbox", "Violations with a notice still to be sent")
_STARTED = Counter("sublet_policy_violations", "Violations that have started", ["policy"])
_ACTIVE = Gauge("sublet_policy_active_violations", "Violations that have not ended", ["policy"])


class Telemetry:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._active = set(evaluator.active)
        self._last_id = max(evaluator.violations, default=0)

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
        counts = collections.Counter(it.policy for it in self._evaluator.active.values())
        _ACTIVE.clear()
        for name in self._evaluator.policies:
            _ACTIVE.labels(name).set(counts[name])
        _PENDING_NOTICES.set(len(self._evaluator.pending_notices))

    def close(self) -> None:
        LEADER.set(0)
        _ACTIVE.clear()
        _PENDING_NOTICES.set(0)
