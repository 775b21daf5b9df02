"""The scheduler's deciding code, in virtual time."""

from sublet.contracts import api
from sublet.contracts.leases import Grant, LeaseReturned
from sublet_scheduler import shares
from sublet_scheduler.queries import Queries
from sublet_scheduler.state import Rules, State
from tests.support.samples import TRACE, at, body, gpu, outcome, report, status


class Desk:
    """A scheduler that hears every message twice."""

    def __init__(self, history=100, jobs_per_user=100, cores=8, fair_share=None, **nodes):
        self.clock, self.cores = 0, cores
        self._granted = set()
        self.nodes = nodes or {"n1": [gpu(0)]}
        self.rules = Rules(60, history, jobs_per_user, fair_share=shares.Rules(**fair_share or {}))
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
        return [
            command for _, command in self.state.take(at(self.clock)).commands if isinstance(command, kind)
        ]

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
        return self.ask().explain(api.ExplainJob(job_id)).reason
