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

# Takes a job, its expected length, and the GPUs in the order to try. If it places the job, it removes the
# ticket and the offers, and calls `Matcher.hold`.
Place = Callable[[QueueEntry, float, Iterator[GpuOffer]], bool]


class Matcher:
    def __init__(
        self, policy: PolicyName, waiting: JobQueue, shares: Shares, learned: Learned | None, now: float
    ) -> None:
        self.free_gpus = FreeGpus()
        # They learn under either policy, so that changing it needs no new start.
        self.idle_forecast = IdleForecast(learned, now)
        self.lengths = LengthForecast()
        self._by_risk = policy == "survival"
        self._waiting = waiting
        self._shares = shares
        # GPUs in use, by the power of two of their jobs' lengths; and each lease's part in that.
        self._running: dict[int, int] = {}
        self._leases: dict[Hashable, tuple[int, int]] = {}

    def hold(self, lease: Hashable, seconds: float, gpus: int) -> None:
        self._leases[lease] = size, gpus = _size(seconds), gpus
        self._running[size] = self._running.get(size, 0) + gpus

    def let_go(self, lease: Hashable) -> None:
        size, gpus = self._leases.pop(lease)
        self._running[size] -= gpus

    def expect(self, line: QueueClass) -> float:
        return self.lengths.expect(line.kind, line.needs.seconds, line.ran_seconds)

    def serve(self, place: Place, fits: Callable[[Needs], bool], now: Now, most: float = math.inf) -> bool:
        """One round. `fits` says whether GPUs are free for such needs. Returns whether it stopped at `most` placements."""
        free_gpus, everyone = self.free_gpus, self._waiting.lines
        if not (free_gpus and everyone):
            return False
        alone = len(everyone) == 1
        turns = [
            (
                0 if alone else self._shares.rank(user, now),
                min(it.tickets[0].order for it in lines.values()),
                user,
            )
            for user, lines in everyone.items()
        ]
        heapq.heapify(turns)
        # For each user who has had a turn, the ticket to try next in each line.
        candidates: dict[str, dict[QueueClass, QueueEntry]] = {}
        while turns and free_gpus and most:
            _, age, user = heapq.heappop(turns)
            if user not in candidates:
                candidates[user] = {line: queue.begin_round() for line, queue in everyone[user].items()}
            if not (heads := candidates[user]):
                continue
            ticket, seconds, offers = (
                self._by_survival(heads.values(), now.clock)
                if self._by_risk
                else self._in_order(heads.values())
            )
            queue = everyone[user][ticket.line]
            most -= (placed := place(ticket, seconds, offers))
            if free_gpus and (following := queue.following(ticket, placed, fits)):
                heads[ticket.line] = following
            else:
                del heads[ticket.line]
            heapq.heappush(turns, (0 if alone else self._shares.rank(user, now), age, user))
        return not most

    def _in_order(self, heads: Collection[QueueEntry]) -> tuple[QueueEntry, float, Iterator[GpuOffer]]:
        return (first := min(heads)), self.expect(first.line), iter(self.free_gpus)

    def _by_survival(
        self, heads: Collection[QueueEntry], now: float
    ) -> tuple[QueueEntry, float, Iterator[GpuOffer]]:
        idle_forecast, free_gpus = self.idle_forecast, self.free_gpus
        spans = free_gpus.aged(idle_forecast.order, now)
        risk = idle_forecast.risks[band(now - free_gpus.since(spans[0][0]))] * idle_forecast.confidence

        def turn(ticket: QueueEntry) -> tuple[int, float, tuple[int, int]]:
            needs, seconds = ticket.line.needs, self.expect(ticket.line)
            patience = min(risk * seconds / 2, 1) * _PATIENCE_SECONDS
            # A large job gives way to none, or nodes would never be kept for it.
            patience = 0 if needs.gpus > 1 or needs.layout else min(patience, seconds * _PATIENCE_IN_LENGTHS)
            return ticket.lowness, ticket.submitted_at + patience, ticket.order

        first = next(iter(heads)) if len(heads) == 1 else min(heads, key=turn)
        size = _size(seconds := self.expect(first.line))
        longer = sum(gpus for other, gpus in self._running.items() if other > size)
        return first, seconds, free_gpus.at(_leaving_first(spans, math.isqrt(longer)))


def _size(seconds: float) -> int:
    return math.frexp(seconds / 2400)[1]


def _leaving_first(spans: list[range], count: int) -> list[range]:
    """The first so many go to the end, where the last of them comes first."""
    left, rest = [], []
    for span in spans:
        left.append(span[:count][::-1])
        rest.append(span[count:])
        count = max(count - len(span), 0)
    return rest + left[::-1]
