"""Which job goes next, and to which GPUs. The scheduler and `sublet replay` both place jobs through this.

Users take turns by fair share, and a user's higher priority goes first. The policy decides the rest.

`longest-idle`: the oldest job, on the GPUs that have been idle longest.

`survival`: a job that runs for L on a GPU whose owner returns at rate r wastes about r L / 2 of its work, so
safety is worth most to long jobs. GPUs are ranked by learned risk, and two rules keep the safe ones for them:

- A job leaves the safest few to longer ones: the square root of how many GPUs those have now, which is about
  how far their demand swings. So as jobs come and go, the fleet sorts itself.
- When the best GPU on offer is risky, a long job counts as younger than it is, and short ones overtake it.
  That is bounded, so nothing starves, and no GPU is ever left idle for it.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator

from sublet.contracts.base import Now
from sublet.contracts.placement import Learned, PolicyName
from sublet_scheduler.jobs.job_queue import JobQueue, QueueClass, QueueEntry
from sublet_scheduler.jobs.length_forecast import LengthForecast
from sublet_scheduler.jobs.requirements import Needs
from sublet_scheduler.placement.choose import GpuOffer
from sublet_scheduler.placement.fair_share import Shares
from sublet_scheduler.placement.free_gpus import FreeGpus
from sublet_scheduler.placement.idle_forecast import IdleForecast, band

# A job will wait this much longer to be spared the loss of all its work, and in proportion for a part of it.
_PATIENCE_SECONDS = 50 * 3600
_PATIENCE_IN_LENGTHS = 12

# Tries to place a job, given the GPUs in the order to try. If it does, it removes the entry and the offers, and
# calls `Matcher.lease_opened`.
Place = Callable[[QueueEntry, Iterator[GpuOffer]], bool]


class Matcher:
    def __init__(
        self, policy: PolicyName, waiting: JobQueue, shares: Shares, learned: Learned | None, now: float
    ) -> None:
        self.free_gpus = FreeGpus()
        # The forecasts learn under either policy, so that changing it needs no new start.
        self.idle_forecast = IdleForecast(learned, now)
        self.lengths = LengthForecast()
        self._by_risk = policy == "survival"
        self._waiting = waiting
        self.shares = shares
        # GPUs in use, by the power of two of their jobs' lengths; and each lease's part in that.
        self._running: Counter[int] = Counter()
        self._leases: dict[Hashable, tuple[int, int]] = {}

    def lease_opened(self, lease: Hashable, queue_class: QueueClass, gpus: int) -> None:
        size = _size(self._expected_seconds(queue_class))
        self._leases[lease] = size, gpus
        self._running[size] += gpus

    def lease_closed(self, lease: Hashable) -> None:
        size, gpus = self._leases.pop(lease)
        self._running[size] -= gpus

    def serve(self, place: Place, fits: Callable[[Needs], bool], now: Now, most: float = math.inf) -> bool:
        """Run a round. `fits` says whether GPUs are free for such needs. Returns whether it made `most` placements."""
        free_gpus, queues = self.free_gpus, self._waiting.by_user
        if not (free_gpus and queues):
            return False
        rank = self.shares.rank if len(queues) > 1 else lambda *_: 0
        oldest = {user: min(it.entries[0].order for it in own.values()) for user, own in queues.items()}
        turns = sorted((rank(user, now), oldest[user], user) for user in queues)
        # For each user who has had a turn, the entry to try next in each class.
        candidates: dict[str, dict[QueueClass, QueueEntry]] = {}
        while turns and free_gpus and most:
            *_, user = heapq.heappop(turns)
            if user not in candidates:
                candidates[user] = {key: queue.begin_round() for key, queue in queues[user].items()}
            if not (heads := candidates[user]):
                continue
            entry, offers = self._next_match(heads.values(), now.clock)
            queue = queues[user][entry.queue_class]
            if placed := place(entry, offers):
                most -= 1
            if free_gpus and (following := queue.following(entry, placed, fits)):
                heads[entry.queue_class] = following
            else:
                del heads[entry.queue_class]
            heapq.heappush(turns, (rank(user, now), oldest[user], user))
        return not most

    def _expected_seconds(self, queue_class: QueueClass) -> float:
        return self.lengths.expect(queue_class.kind, queue_class.needs.seconds, queue_class.ran_seconds)

    def _next_match(self, heads: Collection[QueueEntry], now: float) -> tuple[QueueEntry, Iterator[GpuOffer]]:
        """The entry to try next, and the GPUs in the order to try, as the policy has it."""
        idle_forecast, free_gpus = self.idle_forecast, self.free_gpus
        if not self._by_risk:
            return min(heads), iter(free_gpus)
        spans = free_gpus.aged(idle_forecast.order, now)
        risk = idle_forecast.risks[band(now - free_gpus.since(spans[0][0]))] * idle_forecast.confidence

        def turn(entry: QueueEntry) -> tuple[int, float, tuple[int, int]]:
            needs, seconds = entry.queue_class.needs, self._expected_seconds(entry.queue_class)
            patience = min(risk * seconds / 2, 1) * _PATIENCE_SECONDS
            # A large job gives way to none, or nodes would never be kept for it.
            patience = 0 if needs.gpus > 1 or needs.layout else min(patience, seconds * _PATIENCE_IN_LENGTHS)
            return entry.negated_priority, entry.submitted_at + patience, entry.order

        first = next(iter(heads)) if len(heads) == 1 else min(heads, key=turn)
        size = _size(self._expected_seconds(first.queue_class))
        longer = sum(gpus for other, gpus in self._running.items() if other > size)
        return first, free_gpus.at(_leaving_first(spans, math.isqrt(longer)))


def _size(seconds: float) -> int:
    return math.frexp(seconds / 2400)[1]


def _leaving_first(spans: list[range], count: int) -> list[range]:
    """Move the first `count` positions to the end, in reverse order."""
    left, rest = [], []
    for span in spans:
        left.append(span[:count][::-1])
        rest.append(span[count:])
        count = max(count - len(span), 0)
    return rest + left[::-1]
