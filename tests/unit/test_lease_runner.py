"""The real runners, effect queue, node state and scheduler link, around a fake keeper and workspace."""

import asyncio
import os
from itertools import permutations
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from sublet.config.schema import Config
from sublet.contracts.layouts import Ranks
from sublet.contracts.leases import LeaseEnded, LeaseReturned, Release, Start
from sublet.contracts.owner_api import DeviceView
from sublet.host.event_loop import now
from sublet_executor import effect_queue, lease_runner
from sublet_executor.core import lease
from sublet_executor.core.lease import Cause
from sublet_executor.core.node import NodeState
from sublet_executor.guests.launch_plan import Folders
from sublet_executor.guests.output import Output
from sublet_executor.guests.resource_limits import LeaseLimits
from sublet_executor.peers.scheduler import Handlers, SchedulerLink
from sublet_executor.peers.unrecorded_outcomes import UnrecordedOutcomes
from tests.support.samples import DEV, grant, lease_rules, reading

STEPS = ("keeper", "workspace", "image")


async def settle():
    """Run every callback that is ready, and those that they lead to. No time has to pass."""
    for _ in range(20):
        await asyncio.sleep(0)


class FakeKeeper:
    cgroup = pid = None
    peak_bytes = 0

    def __init__(self, rig):
        self.rig, self.occupied, self.id = rig, False, rig.latest

    def contain(self, pipes, caps, on_contained, on_event):
        self.rig.fail_if_asked("keeper")
        self.occupied, self.on_event = True, on_event
        self.rig.steps[self.id, "keeper"] = lambda why: on_event(lease.Stop(why)) if why else on_contained()
        os.write(pipes[0], b"hello")

    def execute(self, plan):
        self.rig.log.append(("execute", self.id))
        self.plan = plan

    def send_kill(self):
        self.rig.log.append(("kill", self.id))

    def follow_up(self):
        self.rig.log.append(("follow up", self.id))

    def terminate(self):
        self.rig.log.append(("terminate", self.id))

    def gone(self):
        self.occupied = False
        self.on_event(lease.Gone())


class FakeWorkspace:
    folders = Folders("the lease's folders")

    def __init__(self, note):
        self.note, self.has_commit, self.closed, self.heard = note, False, False, []

    def guest_runs(self, keeper_pid):
        self.heard.append("runs")

    def guest_stops(self):
        self.heard.append("stops")

    def close(self, outcome, ended_cleanly, on_saved):
        self.closed, self.ended_cleanly, self.saved = True, ended_cleanly, lambda: on_saved(outcome)
        if not self.has_commit:
            self.saved()
            return outcome
        self.note("saving")
        return replace(outcome, unsaved="not yet")


class FakeBus:
    """Stores output only when `storing` is set."""

    def __init__(self):
        self.chunks, self.storing = 0, asyncio.Event()
        self.storing.set()

    async def store(self, subject, data, message_id):
        await self.storing.wait()
        self.chunks += 1


class Rig:
    """The `ExecutorParts` of a node with two GPUs. `log` has all that was done, in order."""

    name, tracer = "n1", SimpleNamespace(enabled=False)

    def __init__(self, folder):
        self.log, self.sent, self.steps, self.keeper, self.workspace = [], [], {}, {}, {}
        self.failing, self.look_for_claims, self.local_outcomes = None, lambda: None, []
        rules = lease_rules(preparation=tuple(lease_runner.PREPARATION))
        self.node = NodeState(rules, "boot", DEV, now())
        self.node.lend_cores(4)
        self.effects = effect_queue.EffectQueue(self)
        self.effects.start()
        self.read_gpus()
        self.accounts = SimpleNamespace(account_of=lambda user: None, gives_homes=False)
        self.keepers = SimpleNamespace(
            take=self.take, give_back=lambda it: self.log.append(("give back", it.id))
        )
        caps = SimpleNamespace(limits=LeaseLimits(0, 0, 0))
        self.planner = SimpleNamespace(enforcement=lambda *_: caps, plan=lambda *given: given, view=print)
        self.scratch = SimpleNamespace(saving_last_files=0)
        self.caches = None
        self.owners = SimpleNamespace(
            look_for_claims=lambda: self.look_for_claims(), answer=lambda: self.log.append("answer owners")
        )
        self.sensor = SimpleNamespace(tell=lambda: self.log.append("tell sensor"))
        self.unrecorded, self.bus = UnrecordedOutcomes(str(folder)), FakeBus()
        handlers = Handlers(lambda: self.node.status(1, now()), None, None, self.effects.holds_outcome, None)
        self.scheduler = SchedulerLink(Config(), self.unrecorded, handlers)
        self.scheduler._send = self.sent.append
        local = SimpleNamespace(
            open_output=lambda _: Output.kept_by(lambda chunk: None, 1000), deliver=self.local_outcomes.append
        )
        self.sources = {"job": self.scheduler, "direct": local, "pulse": local}

    def fail_if_asked(self, step):
        if self.failing == step:
            raise OSError("no descriptors")

    def take(self):
        self.keeper[self.latest] = FakeKeeper(self)
        return self.keeper[self.latest]

    def open_workspace(self, scratch, granted, account, hooks, **wanted):
        self.fail_if_asked("workspace")
        self.steps[self.latest, "workspace"] = hooks.on_ready
        self.workspace[self.latest] = FakeWorkspace(hooks.note)
        self.workspace[self.latest].wanted = wanted
        return self.workspace[self.latest]

    def pull_image(self, runner, done):
        self.fail_if_asked("image")
        self.steps[self.latest, "image"] = done

    def read_gpus(self):
        for index in range(2):
            self.effects.apply(self.node.reading(reading(index, now().clock), now()))

    def claim(self):
        self.effects.apply(self.node.claim("c", "olga", DeviceView(dev_filesystem=DEV), now()))

    async def command(self, command):
        self.effects.apply(self.node.command(command, now()))
        await settle()

    async def grant(self, lease_id="a", gpu=0, **changes):
        self.latest = lease_id
        await self.command(grant(lease_id, [gpu], node_clock=now().clock, **changes))

    async def finish(self, *steps, lease_id="a", failure=None):
        for step in steps:
            self.steps[lease_id, step](failure)
            await settle()

    async def run(self, lease_id="a", gpu=0):
        await self.grant(lease_id, gpu)
        await self.finish(*STEPS, lease_id=lease_id)
        self.keeper[lease_id].on_event(lease.Executed())
        await settle()

    async def guest_goes(self, lease_id="a"):
        self.keeper[lease_id].gone()
        self.read_gpus()
        await settle()

    async def heartbeat(self):
        self.scheduler.status_soon()
        await settle()

    def done(self, what):
        return [it[1] for it in self.log if it[0] == what]

    @property
    def outcomes(self):
        """The outcomes sent. One is sent again with each heartbeat, so repeats are left out."""
        return list(dict.fromkeys(it for it in self.sent if isinstance(it, LeaseEnded)))

    @property
    def endings(self):
        return [(it.status, it.reason) for it in self.outcomes]


@pytest.fixture
async def rig(monkeypatch, tmp_path):
    monkeypatch.setitem(lease_runner.PREPARATION, "image", lambda *given: made.pull_image(*given))
    monkeypatch.setattr(effect_queue, "_REPORT_DELAY_SECONDS", 0)
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    made = Rig(tmp_path)
    monkeypatch.setattr(lease_runner, "Workspace", made.open_workspace)
    work = (made.scheduler._store_output(made.bus), made.scheduler._send_heartbeats())
    tasks = [asyncio.create_task(it) for it in work]
    yield made
    assert all(task.cancel() for task in tasks)
    assert errors == []


@pytest.mark.parametrize("order", list(permutations(STEPS)), ids="-".join)
async def test_a_guest_executes_once_after_all_three_steps_in_any_order(rig, order):
    rig.look_for_claims = lambda: rig.log.append("look for claims")
    await rig.grant()
    await rig.finish(order[0], order[0], order[1])
    assert rig.done("execute") == []
    rig.log.clear()
    await rig.finish(order[2], order[2])
    assert rig.log[:3] == ["look for claims", "tell sensor", ("execute", "a")]
    assert (rig.done("execute"), rig.keeper["a"].plan[-1]) == (["a"], FakeWorkspace.folders)


def assert_never_ran_and_nothing_is_left(rig):
    assert (rig.done("execute"), rig.done("give back")) == ([], ["a"])
    assert all(it.closed for it in rig.workspace.values())
    assert (rig.node.leases, rig.effects.runners) == ({}, {})


@pytest.mark.parametrize("others_first", [True, False])
@pytest.mark.parametrize("step", STEPS)
async def test_a_step_that_fails_ends_the_lease_with_its_own_reason(rig, step, others_first):
    others = [it for it in STEPS if it != step]
    await rig.grant()
    await rig.finish(*others if others_first else ())
    await rig.finish(step, failure=Cause("failed", "could_not_start", f"no {step}", 126))
    await rig.finish(*others)
    assert (rig.done("kill"), rig.outcomes) == (["a"], [])
    await rig.guest_goes()
    assert [(it.reason, it.detail) for it in rig.outcomes] == [("could_not_start", f"no {step}")]
    assert_never_ran_and_nothing_is_left(rig)


@pytest.mark.parametrize("step", STEPS)
async def test_a_step_that_cannot_start_is_the_nodes_trouble_and_not_the_jobs(rig, step):
    rig.failing = step
    await rig.grant()
    await rig.finish(*STEPS[: STEPS.index(step)])
    if step != "keeper":  # a contained process must be gone before the lease is
        assert (rig.done("kill"), rig.outcomes) == (["a"], [])
        await rig.guest_goes()
    await rig.heartbeat()
    assert rig.endings == [("failed", "refused")]
    assert rig.sent[-1].trouble == "the node cannot start a guest: no descriptors"
    assert_never_ran_and_nothing_is_left(rig)


@pytest.mark.parametrize("step", STEPS)
async def test_an_eviction_waits_for_no_step_and_a_late_step_starts_nothing(rig, step):
    await rig.grant()
    await rig.finish(*(it for it in STEPS if it != step))
    rig.claim()
    assert rig.done("kill") == ["a"]
    await rig.guest_goes()
    assert (rig.node.is_met("c", now()), rig.endings) == (True, [("failed", "refused")])
    await rig.finish(step)
    assert_never_ran_and_nothing_is_left(rig)


@pytest.mark.parametrize("found", ["a claim", "doubt"])
async def test_the_last_look_for_claims_keeps_a_guest_from_executing(rig, found):
    await rig.grant()
    rig.look_for_claims = rig.claim if found == "a claim" else lambda: "cannot look"
    await rig.finish(*STEPS)
    await rig.guest_goes()
    assert rig.endings == [("failed", "refused")]
    assert_never_ran_and_nothing_is_left(rig)


async def test_a_lease_with_ranks_is_reserved_after_its_last_step_and_waits_for_its_peers(rig):
    ranks = Ranks(own=(0,), threads=1, gpu_ranks=2, gpus_per_rank=1, node_rank=0, node_of=(0, 1))
    await rig.grant(launch=replace(grant().launch, ranks=ranks))
    await rig.finish(*STEPS[:2])
    assert rig.node.leases["a"].rendezvous is None
    await rig.finish(STEPS[2])
    (reserved,) = rig.sent[-1].leases
    assert (reserved.rendezvous.address, rig.done("execute")) == ("127.0.0.1", [])
    await rig.command(Start(1, "a", reserved.rendezvous))
    assert rig.keeper["a"].plan[1] == reserved.rendezvous


async def test_every_guest_is_killed_before_any_other_work(rig):
    await rig.run("a", 0)
    await rig.run("b", 1)
    rig.log.clear()
    rig.claim()
    assert rig.log == [("kill", "a"), ("kill", "b"), ("follow up", "a"), ("follow up", "b")]
    await settle()
    assert rig.log[4] == "answer owners"


async def test_a_kill_overtakes_the_effects_that_were_decided_before_it(rig):
    await rig.run("a", 0)
    await rig.run("b", 1)
    rig.log.clear()
    rig.effects.apply(rig.node.command(Release(1, "a", ""), now()) + rig.node.training([1], 0, now()))
    assert rig.log == [("kill", "b"), ("follow up", "b"), ("terminate", "a")]


@pytest.mark.parametrize("last", ["save", "output"])
async def test_the_outcome_waits_for_the_last_save_and_the_output_but_the_gpu_does_not(rig, last):
    rig.bus.storing.clear()
    await rig.run()
    rig.workspace["a"].has_commit = True
    rig.claim()
    await rig.guest_goes()
    assert rig.node.is_met("c", now())
    assert any(isinstance(it, LeaseReturned) for it in rig.sent)
    finish = {"save": rig.workspace["a"].saved, "output": rig.bus.storing.set}
    finish["output" if last == "save" else "save"]()
    await rig.heartbeat()
    assert (rig.outcomes, list(rig.unrecorded.outcomes)) == ([], ["a"])
    finish[last]()
    await settle()
    assert (rig.endings, rig.effects.runners) == ([("preempted", "owner_resumed")], {})
    assert rig.outcomes[0].output_chunks == rig.bus.chunks == 2  # the guest's line, and the workspace's note


async def test_until_the_last_save_is_done_the_outcome_that_a_restart_would_send_says_that_it_is_not(rig):
    await rig.run()
    rig.workspace["a"].has_commit = True
    rig.claim()
    await rig.guest_goes()
    assert rig.unrecorded.outcomes["a"].unsaved == "not yet"
    rig.workspace["a"].saved()
    await settle()
    assert [it.unsaved for it in (*rig.outcomes, *rig.unrecorded.outcomes.values())] == [None, None]


@pytest.mark.parametrize(("code", "killed"), [(0, False), (0, True), (143, False)])
async def test_a_guest_ends_cleanly_only_if_it_exits_with_0_and_nothing_of_it_is_killed(rig, code, killed):
    await rig.run()
    await rig.command(Release(1, "a", ""))
    assert rig.workspace["a"].heard == ["runs", "stops"]
    rig.keeper["a"].on_event(lease.Exited(code))
    if killed:
        rig.claim()
    await rig.guest_goes()
    assert rig.workspace["a"].ended_cleanly == (code == 0 and not killed)


async def test_a_refused_grant_is_answered_without_a_runner(rig):
    rig.claim()
    await rig.grant()
    assert (rig.endings, rig.keeper, rig.effects.runners) == ([("failed", "refused")], {}, {})


async def test_on_a_fleet_a_direct_lease_gets_a_home_and_no_checkpoint_folder(rig):
    rig.latest, rig.accounts.gives_homes = "a", True
    rig.effects.apply(rig.node.begin(grant(), "direct", now()))
    await rig.finish("keeper", "workspace", "image")
    assert rig.workspace["a"].wanted == {"with_home": True, "is_job": False}
    assert rig.keeper["a"].plan[-1] == FakeWorkspace.folders


@pytest.mark.parametrize("kind", ["direct", "pulse"])
async def test_a_local_lease_has_no_workspace_and_its_outcome_goes_only_to_its_source(rig, kind):
    rig.latest = "a"
    rig.effects.apply(rig.node.begin(grant(), kind, now()))
    await rig.finish("keeper", "image")
    assert (rig.workspace, rig.keeper["a"].plan[-1].temporary) == ({}, None)
    rig.keeper["a"].on_event(lease.Exited(0))
    await rig.guest_goes()
    assert [(it.status, it.exit_code) for it in rig.local_outcomes] == [("released", 0)]
    assert (rig.outcomes, rig.unrecorded.outcomes, rig.effects.runners) == ([], {}, {})
