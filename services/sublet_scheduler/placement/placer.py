"""Places waiting jobs: runs the matcher's rounds, and turns each match into an attempt and its grants."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from msgspec.structs import replace

from sublet.contracts.base import Now
from sublet.contracts.jobs import Attempt, Job, Part
from sublet_scheduler.jobs import arrays, grants, lifecycle, missing_folder, requirements
from sublet_scheduler.jobs.job_queue import QueueEntry
from sublet_scheduler.jobs.requirements import Needs
from sublet_scheduler.jobs.table import JobTable
from sublet_scheduler.nodes.reconcile import Reconciler
from sublet_scheduler.nodes.view import NodeView
from sublet_scheduler.placement import choose
from sublet_scheduler.placement.choose import Choice, GpuOffer
from sublet_scheduler.placement.gpu_tracker import GpuTracker
from sublet_scheduler.placement.matcher import Matcher
from sublet_scheduler.placement.reservations import Reservations

# Among more GPUs than this, a search that found nothing is not repeated at once, nor is an explanation.
LARGE_FLEET_GPUS = 256
_SEARCH_AGAIN_SECONDS = 1.0
_MOST_CACHED = 1000
# A round is limited, so that a whole fleet coming free does not keep requests waiting.
_PLACEMENTS_A_ROUND = 256
# A node that has been silent for longer than this is not merely starting again.
_DOWN_SECONDS = 600


def _is_worth_waiting_for(node: NodeView, now: Now) -> bool:
    """Whether a job that has not found its folder elsewhere should wait for its turn on this node."""
    return now.clock - node.silent_since < _DOWN_SECONDS and (node.status is None or node.status.lending)


class Placer:
    def __init__(
        self,
        table: JobTable,
        nodes: Mapping[str, NodeView],
        matcher: Matcher,
        reservations: Reservations,
        reconciler: Reconciler,
    ) -> None:
        self.gpu_tracker = GpuTracker(matcher)
        # Why jobs with these needs wait, and when that was worked out.
        self.summaries: dict[Needs, tuple[str, float]] = {}
        self._table = table
        self._nodes = nodes
        self._matcher = matcher
        self._reservations = reservations
        self._reconciler = reconciler
        self._serials = itertools.count(1)
        self._searched_at: dict[Needs, float] = {}
        # The jobs whose placement raised an error in this round, and what to tell their users.
        self._errors: dict[str, str] = {}
        # How many nodes there are of each kind, and why none could run certain needs. `fleet_changed` clears both.
        self._kinds: Counter[requirements.NodeKind] | None = None
        self._impossible: dict[Needs, str | None] = {}

    def place_waiting_jobs(self, now: Now) -> bool:
        """Run one round. Returns whether it stopped at its limit, so that another should follow at once."""
        self._give_up_on_missing_folders(now)
        self._reservations.begin_round(self._table.waiting.has)
        if self._table.waiting:
            self.gpu_tracker.refresh(now.clock)
        more = self._matcher.serve(
            partial(self._place, now), partial(self._fits, now), now, _PLACEMENTS_A_ROUND
        )
        while self._errors:
            self._table.fail(*self._errors.popitem(), now)
        for cache in (self._searched_at, self._impossible, self.summaries):
            if len(cache) > _MOST_CACHED:
                cache.clear()
        return more

    def impossibility(self, job: Job) -> str | None:
        """Why no node that the fleet has could ever run this job."""
        is_new = job.id not in self._table.jobs and not job.array_id
        if is_new and (misspelt := requirements.unknown_node(job, self._nodes)):
            return misspelt
        return self._impossibility_of(Needs.of(job))

    def _impossibility_of(self, needs: Needs) -> str | None:
        if needs not in self._impossible:
            cap = self._matcher.shares.fleet_cap(needs.user)
            if needs.only or needs.excluded or needs.without_folder:
                kinds = {name: node.kind for name, node in self._nodes.items() if node.hardware}
                self._impossible[needs] = requirements.impossibility_by_name(needs, kinds, cap)
            else:
                if self._kinds is None:
                    self._kinds = Counter(node.kind for node in self._nodes.values() if node.hardware)
                self._impossible[needs] = requirements.impossibility(needs, self._kinds, cap)
        return self._impossible[needs]

    def fleet_changed(self) -> None:
        self._kinds = None
        self._impossible.clear()

    def _give_up_on_missing_folders(self, now: Now) -> None:
        """Fail each job that has just come back from a node without its folder, if it has no other node to try."""
        sent_back = [it.after.id for it in self._table.changes if missing_folder.was_sent_back(it.after)]
        nodes = self._nodes.values() if sent_back else ()
        not_lending = {it.name for it in nodes if not _is_worth_waiting_for(it, now)}
        for job_id in sent_back:
            job = self._table.jobs.get(job_id)
            if not (job and missing_folder.was_sent_back(job)):
                continue
            needs = Needs.of(job)
            needs = needs._replace(without_folder=needs.without_folder | not_lending)
            if missing_folder.has_tried_enough(job) or self._impossibility_of(needs):
                last = job.attempts[-1]
                self._table.put(lifecycle.finish(job, "failed", last.detail, now.wall, last.exit_code), now)

    def _place(self, now: Now, entry: QueueEntry, offers: Iterator[GpuOffer]) -> bool:
        """Place one job. Nothing changes until its attempt has been worked out, so an error fails this job alone."""
        job, needs, over_cap = self._table.jobs[entry.job_id], entry.needs, self._matcher.shares.over_cap
        try:
            if over_cap(job.user, needs.least_gpus, now):
                return False
            if (choice := self._choose(needs, offers, now.clock)) is None:
                self._reservations.blocked(entry, self._nodes.values(), now)
                return False
            if needs.layout and over_cap(job.user, sum(len(it.gpus) for it in choice.picks), now):
                return False
            if job.array:
                job = self._table.task(job, arrays.next_index(job.array))
            job = lifecycle.granted(job, self._new_attempt(job, choice, now))
        except Exception as error:
            self._errors[entry.job_id] = lifecycle.internal_error(error)
            return False
        self._table.put(job, now)
        for part, pick in zip(job.attempts[-1].leases, choice.picks, strict=True):
            if pick.node.status:
                self._reconciler.send_grant(job, part, pick.node.status)
            self.gpu_tracker.taken(part.node, part.gpus)
        return True

    def _fits(self, now: Now, needs: Needs) -> bool:
        try:
            if self._matcher.shares.over_cap(needs.user, needs.least_gpus, now):
                return False
            return self._choose(needs, self._matcher.free_gpus, now.clock) is not None
        except Exception:
            return True  # the search then goes on to the job that is the cause, and `_place` fails it

    def _choose(self, needs: Needs, offers: Iterable[GpuOffer], now: float) -> Choice | None:
        if now < self._searched_at.get(needs, -math.inf) + _SEARCH_AGAIN_SECONDS:
            return None
        unreserved = (it for it in offers if not self._reservations.blocks(needs, it.node.name, now))
        suitable = (it for it in unreserved if not choose.obstacle(needs, it.node, it.gpu, now))
        choice = choose.choose(needs, suitable, NodeView.free_cores)
        if choice is None and len(self._matcher.free_gpus) > LARGE_FLEET_GPUS:
            self._searched_at[needs] = now
        return choice

    def _new_attempt(self, job: Job, choice: Choice, now: Now) -> Attempt:
        parts = []
        for node, gpus, share in choice.picks:
            part = Part(
                node=node.name,
                lease_id=grants.lease_id_for(job, self._reconciler.epoch, next(self._serials)),
                gpus=tuple(it.index for it in gpus),
                gpu_uuids=tuple(it.uuid for it in gpus),
                executor_start_id=node.status.start_id if node.status else "",
            )
            parts.append(replace(part, ranks=share.ranks, cores=share.cores) if share else part)
        number = job.attempts[-1].number + 1 if job.attempts else 1
        simulated = choice.picks[0].gpus[0].simulated
        attempt = Attempt(number=number, simulated=simulated, granted_at=now.wall, **parts[0].location)
        if (counts := choice.counts) is None:
            return attempt
        return replace(
            attempt, parts=tuple(parts), gpu_ranks=counts.gpu_ranks, gpus_per_rank=counts.gpus_per_rank
        )
