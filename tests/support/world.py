"""The real scheduler, executor and idle clocks, in a made-up world that does its worst.

Messages on the bus are dropped, repeated and reordered. Services crash, and owners come and go.
The promises are checked against what the world's processes did, not against what anybody reports.
"""

import random
from collections import Counter
from dataclasses import dataclass, field

from sublet.contracts.gpus import NodeReport
from sublet.contracts.layouts import Rendezvous
from sublet.contracts.leases import LeaseEnded, LeaseReturned, LeaseStarted, Recorded, Start
from sublet.contracts.owner_api import DeviceView
from sublet.contracts.sensor_link import Guest, Holds
from sublet_executor.core import lease
from sublet_executor.core.node import NodeState
from sublet_scheduler.state import SchedulerRules, State
from sublet_sensor.drivers.interface import Identity, Process, Sample
from sublet_sensor.idle import IdleClock
from tests.support.samples import DEV, GIB, TRACE, at, body, idle_rules, lease_rules

GPUS = 2
WINDOW = 1
STEPS = ("keeper", "workspace")


@dataclass
class Occupant:
    """A guest's processes. Its memory outlasts them."""

    grant: object
    pid: int
    executed: bool = False
    alive: bool = True
    memory: bool = False
    killed: bool = False
    events: list = field(default_factory=list)


class Machine:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.uuids = [f"GPU-{name}{index}" for index in range(GPUS)]
        self.occupants = {}
        self.outbox = {}
        self.locks = {}
        self.owners = set()
        self.boots = 0
        self.clocks = [IdleClock(name, i, idle_rules(idle_window=WINDOW), 0) for i in range(GPUS)]
        for clock, uuid in zip(self.clocks, self.uuids, strict=True):
            clock.identify(Identity(uuid=uuid))
        self.restart_executor()

    def restart_executor(self):
        """The keepers kill every guest. Outcomes that were not yet saved are forgotten."""
        for occupant in self.occupants.values():
            occupant.alive, occupant.events = False, []
        self.outbox = {key: value for key, value in self.outbox.items() if self.world.random.random() < 0.5}
        self.boots += 1
        rules = lease_rules(
            idle_window_seconds=WINDOW, stop_grace_seconds=1, stuck_after_seconds=5, preparation=STEPS
        )
        self.node = NodeState(rules, f"{self.name}{self.boots}", DEV, self.world.now)
        self.node.lend_cores(4)
        self.node.restore(self.outbox, ())
        self.find_claims()

    def find_claims(self):
        for claim_id, index in self.locks.items():
            view = DeviceView(gpus=(str(index),), dev_filesystem=DEV)
            self.apply(self.node.claim(claim_id, "olga", view, self.world.now))

    def command(self, command):
        if isinstance(command, Recorded):
            self.outbox.pop(command.lease_id, None)
        if isinstance(command, Start):
            self.find_claims()
        self.apply(self.node.command(command, self.world.now))

    def apply(self, effects):
        for effect in effects:
            match effect:
                case lease.Prepare(lease_id):
                    grant = self.node.leases[lease_id].grant
                    self.world.pids += 2
                    self.world.granted[grant.launch.first_lease_id] += 1
                    rendezvous = Rendezvous("a", 1, 2, "") if grant.launch.ranks else None
                    steps = self.world.random.sample(STEPS, len(STEPS))
                    events = [lease.Prepared(step, rendezvous) for step in steps]
                    self.occupants[lease_id] = Occupant(grant, self.world.pids, events=events)
                case lease.Execute(lease_id):
                    self.execute(self.occupants[lease_id].grant)
                case lease.Kill(lease_id):
                    self.occupants[lease_id].killed = True
                case LeaseEnded():
                    self.outbox[effect.lease_id] = effect
                    self.world.send("event", self.name, effect)
                case LeaseStarted() | LeaseReturned():
                    self.world.send("event", self.name, effect)
        self.tell_sensor()

    def execute(self, grant):
        self.world.executed[grant.lease_id] += 1
        self.world.runs[grant.launch.job_id] += grant.lease_id == grant.launch.first_lease_id
        if grant.launch.ranks:
            self.world.seen["rank started"] += 1
            assert self.world.granted[grant.launch.first_lease_id] == 2, (
                "a rank started before all were reserved"
            )
        assert self.world.executed[grant.lease_id] == 1, "a lease started twice"
        assert not any(self.used_by_guests(uuid) for uuid in grant.gpus), "a GPU has two guests"
        assert not {self.uuids[index] for index in self.locks.values()} & set(grant.gpus), "ran under a claim"
        occupant = self.occupants[grant.lease_id]
        occupant.executed = occupant.memory = True
        occupant.events.append(lease.Executed())

    def used_by_guests(self, uuid):
        return [it for it in self.occupants.values() if uuid in it.grant.gpus and it.memory]

    def tell_sensor(self):
        guests = tuple(
            Guest(
                lease_id=it.id,
                job_id="",
                gpus=tuple(it.held),
                phase=it.phase_name,
                keeper_pid=self.occupants[it.id].pid - 1,
            )
            for it in self.node.leases.values()
        )
        claimed = {uuid: "claimed" for it in self.node.claims.by_id.values() for uuid in it.selection.uuids}
        for clock in self.clocks:
            clock.hold(Holds(guests, claimed, dict(self.node.claims.owner_seen_at)), self.world.now.clock)

    def read_gpus(self):
        now = self.world.now
        for index, clock in enumerate(self.clocks):
            processes = [
                Process(pid=it.pid, memory_bytes=GIB, exists=it.alive, ancestors=(it.pid - 1,) * it.alive)
                for it in self.used_by_guests(self.uuids[index])
            ] + [Process(pid=1, memory_bytes=GIB)] * (index in self.owners)
            used = GIB * len(processes)
            memory = {
                "memory_total_bytes": 9 * GIB,
                "memory_used_bytes": used,
                "memory_free_bytes": 9 * GIB - used,
            }
            clock.observe(Sample(processes=tuple(processes), utilization_pct=0, **memory), now.clock)
            self.apply(self.node.reading(clock.reading(GPUS, now.clock), now))
            if index in self.owners:
                assert all(it.killed or not it.alive for it in self.used_by_guests(self.uuids[index])), (
                    "owner ignored"
                )

    def move(self, occupant):
        """One step in a guest's life."""
        dice = self.world.random.random()
        if occupant.events:
            event = occupant.events.pop(0)
            if isinstance(event, lease.Prepared):
                self.find_claims()
            self.apply(self.node.step(occupant.grant.lease_id, event, self.world.now))
        elif occupant.alive and (occupant.killed or (occupant.executed and dice < 0.25)):
            code = -9 if occupant.killed else int(dice < 0.05)
            self.world.exits[occupant.grant.launch.job_id, code] += 1
            occupant.alive, occupant.events = False, [lease.Exited(code, "SIGKILL"), lease.Gone()]
        elif not occupant.alive:
            occupant.memory = False
            if occupant.grant.lease_id not in self.node.leases:
                del self.occupants[occupant.grant.lease_id]

    def heartbeat(self):
        now = self.world.now
        self.world.send(
            "report", self.name, NodeReport(tuple(it.gpu(now.clock) for it in self.clocks), "s", 1, now.clock)
        )
        for message in (*self.outbox.values(), self.node.status(1, now)):
            self.world.send("event", self.name, message)

    def claim(self, index):
        """The executor kills in the very step in which it hears of a claim, whatever else is down."""
        self.world.pids += 2
        self.locks[f"c{self.world.pids}"] = index
        if self.world.random.random() < 0.7:
            self.find_claims()
            if len(self.node.gpus) == GPUS:
                assert all(it.killed or not it.alive for it in self.used_by_guests(self.uuids[index])), (
                    "claim ignored"
                )

    def release(self):
        for claim_id in list(self.locks)[:1]:
            del self.locks[claim_id]
            self.node.claims.end(claim_id, self.world.now.clock)
            self.tell_sensor()

    def check_claims(self):
        for claim_id in self.node.claims.by_id:
            if self.node.is_met(claim_id, self.world.now):
                guests = self.used_by_guests(self.uuids[self.locks[claim_id]])
                # A claim waits for the memory of an earlier executor's guest only if the sensor can name it.
                ours = [it for it in guests if it.alive or it.grant.start_id == f"{self.name}{self.boots}"]
                assert not ours, "a claim returned too soon"
                self.world.seen["claim met"] += 1


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = at(0)
        self.pids = 10
        self.in_flight = []
        self.submissions = []
        self.journal = {}
        self.epoch = 0
        self.executed, self.runs, self.exits, self.seen = Counter(), Counter(), Counter(), Counter()
        self.granted, self.last_submission = Counter(), 0
        self.machines = {}
        self.restart_scheduler()
        for name in ("a", "b"):
            self.machines[name] = Machine(self, name)

    def restart_scheduler(self):
        self.epoch += 1
        self.state = State(
            self.epoch, SchedulerRules(node_timeout_seconds=5, history=1000, jobs_per_user=1000), self.now
        )
        self.state.restore(self.journal.values(), {}, self.last_submission, self.now)

    def send(self, *message):
        self.in_flight.append(message)

    def deliver(self, kind, name, message):
        if kind == "command":
            self.machines[name].command(message)
        else:
            (self.state.report if kind == "report" else self.state.lease_event)(name, message, self.now)

    def commit(self):
        for sequence, data in enumerate(self.submissions, 1):  # all of them, every time
            self.state.submit(sequence, "alice", data, TRACE, self.now.wall, self.now)
        decisions = self.state.take(self.now)
        self.last_submission = self.state.last_submission
        for _, job in decisions.changes:
            before = self.journal.get(job.id)
            if before and before.finished:
                assert (job.state, job.exit_code) == (before.state, before.exit_code), (
                    "a job has two outcomes"
                )
            self.journal[job.id] = job
        for name, command in decisions.commands:
            self.send("command", name, command)
        parts = [it for job in self.journal.values() if job.open_attempt for it in job.open_attempt.leases]
        held = [uuid for it in parts if not it.outcome for uuid in it.gpu_uuids]
        assert len(held) == len(set(held)), "a GPU has two leases"

    def pass_time(self, seconds):
        self.now = at(self.now.clock + seconds)
        self.state.tick(self.now)
        for machine in self.machines.values():
            machine.apply(machine.node.tick(self.now))

    def submit(self):
        pick = self.random.choice
        across = {"layout": {"ranks": 2, "gpus_per_rank": 1, "ranks_per_node": 1}}
        kind = pick([{}, {}, {"gpus": 2}, {"array": "1-3%2", "max_fails": 0}, across])
        self.submissions.append(body(retries=pick([0, 1]), requeue=pick([True, True, False]), **kind))

    def trouble(self):
        """One thing happens."""
        pick = self.random.choice
        machine, index = pick(list(self.machines.values())), pick(range(GPUS))

        def bus():
            if self.in_flight:
                recent = self.random.random() < 0.8
                message = self.in_flight.pop(pick(range(len(self.in_flight))[-6 if recent else 0 :]))
                if self.random.random() < 0.3:
                    self.in_flight.insert(0, message)
                if self.random.random() < 0.9:
                    self.deliver(*message)

        def cancel():
            if self.state.jobs:
                self.state.cancel(pick(list(self.state.jobs)), "cancelled", self.now)

        things = {
            bus: 400,
            self.commit: 80,
            (lambda: machine.occupants and machine.move(pick(list(machine.occupants.values())))): 150,
            machine.read_gpus: 60,
            machine.heartbeat: 40,
            (lambda: self.pass_time(pick([0.01, 0.2, 0.5]))): 60,
            (lambda: self.pass_time(40)): 0.3,
            self.submit: 12,
            cancel: 2,
            (lambda: machine.claim(index)): 6,
            machine.release: 20,
            (lambda: machine.owners.add(index)): 3,
            machine.owners.clear: 15,
            machine.restart_executor: 2,
            self.restart_scheduler: 2,
        }
        self.random.choices(list(things), list(things.values()))[0]()
        machine.check_claims()

    def heal(self):
        """No more trouble. Everything that was acknowledged must now finish."""
        for _ in range(1000):
            self.pass_time(0.5)
            for machine in self.machines.values():
                machine.owners.clear()
                machine.release()
                for occupant in list(machine.occupants.values()):
                    machine.move(occupant)
                machine.read_gpus()
                machine.heartbeat()
            self.commit()
            while self.in_flight:
                self.deliver(*self.in_flight.pop(0))
            if self.last_submission == len(self.submissions) and all(
                job.finished for job in self.journal.values()
            ):
                return
        raise AssertionError("a job was lost")

    def check_outcomes(self):
        for job in self.journal.values():
            if array := job.array:
                tasks = Counter(it.state for it in self.journal.values() if it.array_id == job.id)
                counts = array.succeeded, array.failed, array.cancelled - array.unrecorded
                assert counts == (tasks["succeeded"], tasks["failed"], tasks["cancelled"]), (
                    "an array miscounted"
                )
                continue
            assert job.requeue or job.retries or self.runs[job.id] <= 1, "a job ran twice under --no-requeue"
            assert job.state != "succeeded" or self.exits[job.id, 0], "a job succeeded that never did"
            assert job.retries_used <= self.exits[job.id, 1], "a retry was used by something but a failure"
            if job.state == "failed" and job.requeue:
                assert self.exits[job.id, 1] > job.retries, "a job failed with retries left"
            self.seen.update([job.state, *(attempt.status for attempt in job.attempts)])


def run(seed, steps=2000):
    world = World(seed)
    for _ in range(steps):
        world.trouble()
    world.heal()
    world.check_outcomes()
    return world.seen
