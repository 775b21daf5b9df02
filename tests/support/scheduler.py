"""The scheduler's deciding code, in virtual time."""

from sublet.contracts import scheduler_api
from sublet.contracts.base import encode
from sublet.contracts.journal import Batch
from sublet.contracts.leases import Grant, LeaseReturned
from sublet_scheduler.api.queries import Queries
from sublet_scheduler.journal import decode
from sublet_scheduler.placement.fair_share import ShareRules
from sublet_scheduler.state import SchedulerRules, State
from tests.support.samples import TRACE, at, body, gpu, outcome, report, status


class VirtualScheduler:
    """A scheduler that hears every message twice."""

    def __init__(self, history=100, jobs_per_user=100, cores=8, fair_share=None, **nodes):
        self.clock, self.cores = 0, cores
        self._granted = set()
        self.nodes = nodes or {"n1": [gpu(0)]}
        self.rules = SchedulerRules(60, history, jobs_per_user, fair_share=ShareRules(**fair_share or {}))
        self.state = State(1, self.rules, at(0))
        self.beat()

    def beat(self, **changes):
        for name, gpus in self.nodes.items():
            self.state.report(name, report(gpus, self.clock), at(self.clock))
            self.state.lease_event(name, status(self.clock, cores=self.cores, **changes), at(self.clock))

    def wait(self, seconds):
        for _ in range(seconds):
            self.clock += 1
            self.state.tick(at(self.clock))

    def submit(self, user="alice", submitted_at=0, **fields):
        sequence = self.state.last_submission + 1
        for _ in range(2):
            self.state.submit(sequence, user, body(**fields), TRACE, submitted_at, at(self.clock))
        return str(sequence)

    def hear(self, *events, node="n1"):
        for event in events * 2:
            self.state.lease_event(node, event, at(self.clock))

    def commands(self, kind):
        return [command for _, command in self.take().commands if isinstance(command, kind)]

    def take(self):
        return self.state.take(at(self.clock))

    def placed(self):
        """A grant that is only sent again does not count."""
        new = {it.lease_id: it for it in self.commands(Grant) if it.lease_id not in self._granted}
        self._granted.update(new)
        return [(it.launch.job_id, *it.gpus) for it in new.values()]

    def lease(self, job_id="1"):
        return self.state.jobs[job_id].attempts[-1].lease_id

    def end(self, job_id="1", *how, **details):
        for part in self.state.jobs[job_id].attempts[-1].leases:
            self.hear(
                outcome(part.lease_id, *how, clock=self.clock, **details),
                LeaseReturned(part.lease_id),
                node=part.node,
            )
        self.wait(1)
        self.beat()
        return self.state.jobs[job_id]

    def restart(self, learned=None):
        stored, last = list(self.state.jobs.values()), self.state.last_submission
        self.state = State(self.state.epoch + 1, self.rules, at(self.clock), learned)
        self.state.restore(stored, {}, last, at(self.clock))
        self.beat()

    def ask(self, user="alice", admin=False):
        return Queries(self.state, user, admin, at(self.clock))

    def why(self, job_id="1"):
        return self.ask().explain(scheduler_api.ExplainJob(job_id)).reason


class StoringScheduler(VirtualScheduler):
    """A scheduler that encodes its decisions as the journal does, and restarts from those bytes alone.

    `limits` has, for some of the nodes, what their executors say in each status.
    """

    def __init__(self, limits=None, **options):
        self.journal, self.limits = [], limits or {}
        super().__init__(**{"history": 10**6, "jobs_per_user": 10**6} | options)

    def beat(self):
        for name, gpus in self.nodes.items():
            self.state.report(name, report(gpus, self.clock), at(self.clock))
            said = status(self.clock, cores=self.cores, **self.limits.get(name, {}))
            self.state.lease_event(name, said, at(self.clock))

    def take(self):
        decisions = super().take()
        changed = {job.id: job for _, job in decisions.changes}
        batch = Batch(
            self.state.epoch, self.state.last_submission, jobs=tuple(changed.values()), nodes=decisions.nodes
        )
        self.journal.append(encode(batch))
        return decisions

    def restart(self, nodes_up=True):
        batches = [decode(data, 1, Batch) for data in self.journal]
        stored = {job.id: job for batch in batches for job in batch.jobs}
        nodes = {name: record for batch in batches for name, record in batch.nodes.items()}
        self.state = State(self.state.epoch + 1, self.rules, at(self.clock))
        self.state.restore(stored.values(), nodes, batches[-1].last_submission, at(self.clock))
        if nodes_up:
            self.beat()
