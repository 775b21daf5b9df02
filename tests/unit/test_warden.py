"""The warden's decisions, and what it does when its surroundings fail."""

import json
import threading
from unittest import mock

import msgspec
import pytest

from sublet import SubletError
from sublet.bus.limits_feed import Entry
from sublet.config import load, schema
from sublet.contracts.base import Now, encode
from sublet.contracts.usage import HostLimits, HostUsage, Limit, ProgramUse, UserUse
from sublet_warden import saved_limits, usage, user_lookup, wanted_limits
from sublet_warden.enforcer import Enforcer
from sublet_warden.gpu_users import GpuUsers
from sublet_warden.slices import Slices
from sublet_warden.usage import Consumer, GpuShare, HostScan, Process
from sublet_warden.wanted_limits import Account, TimedLimit
from tests.support.cluster import until

MIB = 2**20


def limit(user="alice", **values):
    return Limit(user=user, policy="test", **values)


@pytest.mark.parametrize("writers_clock", [0, 1e9, 9e10])
def test_a_limit_lasts_its_length_less_its_age_whatever_the_writers_clock(writers_clock):
    asked = HostLimits(writers_clock, (limit(until=writers_clock + 60), limit()))
    orders = wanted_limits.with_deadlines(asked, age_seconds=20, clock=500)
    assert wanted_limits.unexpired(orders, 539.9) == orders
    assert wanted_limits.unexpired(orders, 540) == orders[1:]


@pytest.mark.parametrize(("wall", "left"), [(1030, 70), (2000, -900), (5, 100)])
def test_a_reboot_takes_off_the_time_that_it_took_and_never_adds_any(wall, left):
    orders = wanted_limits.after_reboot(
        [TimedLimit(limit(), 600), TimedLimit(limit(), None)], Now(500, 1000), Now(7, wall)
    )
    assert [it.ends_at for it in orders] == [7 + left, None]


@pytest.mark.parametrize(
    ("asked", "covered"),
    [
        (limit("alice"), True),
        (limit("1000"), True),
        (limit("bob"), False),
        (limit(None, but_users=("bob",), but_groups=("alice",)), True),
        (limit(None, but_users=("alice",)), False),
        (limit(None, but_groups=("staff",)), False),
        (limit("alice", but_groups=("staff",)), False),
    ],
)
def test_whom_a_limit_covers(asked, covered):
    assert wanted_limits.covers(asked, Account(1000, "alice", ("staff",))) == covered


def test_limits_combine_as_the_least_and_only_named_ones_hold_on_an_owner():
    asked = [limit(cpu_cores=1), limit(cpu_cores=4, memory_bytes=MIB), limit(cpu_cores=2, named=True)]
    assert wanted_limits.wanted(asked, None) == ({"cpu": 1_000_000, "memory": MIB}, None)
    values, obstacle = wanted_limits.wanted(asked, "it trains")
    assert (values, obstacle.partition(",")[0]) == ({"cpu": 2_000_000}, "it trains")
    assert wanted_limits.wanted(asked[2:], "it trains") == ({"cpu": 2_000_000}, None)


def test_absurd_limits_become_ones_that_the_kernel_takes():
    assert wanted_limits.lowest([limit(cpu_cores=-1e308, memory_bytes=-5)]) == {
        "cpu": 10_000,
        "memory": 2**16,
    }
    assert wanted_limits.lowest([limit(cpu_cores=1e308, memory_bytes=10**30)]) == {
        "cpu": 10**11,
        "memory": 2**60,
    }


def test_a_memory_limit_follows_use_down_and_never_up():
    present, steps = None, []
    for unreclaimable in (1000, 1090, 500, 540, 10, 90):
        present = wanted_limits.harmless_memory(100 * MIB, present, unreclaimable * MIB)
        steps.append(present // MIB)
    assert steps == [1104, 1104, 552, 552, 100, 100]


def test_a_dip_in_use_counts_only_once_it_has_lasted():
    peaks = wanted_limits.Peaks(60)
    samples = [(0, 900), (10, 5), (20, 700), (59, 5), (61, 5), (81, 5)]
    assert [peaks.note(1000, size, clock) for clock, size in samples] == [900, 900, 900, 900, 700, 5]


def process(pid, cpu_seconds, started_at=0, path="/bin/a"):
    return Process(pid, started_at, path, "a", cpu_seconds, 0, MIB)


def login(cpu_seconds, *processes):
    return {"slice": Consumer("login", "alice", processes, cpu_seconds, MIB)}


@pytest.mark.parametrize(
    ("before", "after", "cores"),
    [
        pytest.param(login(50, process(1, 5)), login(70, process(1, 6)), 2, id="the cgroup's count"),
        pytest.param(login(None, process(1, 5)), login(None, process(1, 6)), 0.1, id="no count"),
        pytest.param(login(50, process(1, 5)), login(3, process(1, 3, 104)), 0.3, id="made again, same PID"),
        pytest.param({}, login(900, process(1, 900), process(2, 4, 101)), 0.4, id="moved in with a past"),
    ],
)
def test_cores_between_two_looks(before, after, cores):
    assert [it.cpu_cores for it in usage.between(HostScan(100, before), HostScan(110, after), 5)] == [cores]


def test_a_users_guests_are_summed_and_an_unread_gpu_is_not_idle():
    def guests(*gpus):
        consumers = {
            str(n): Consumer("guest", "bob", (process(n, 0),), 0, MIB, (it,)) for n, it in enumerate(gpus)
        }
        (use,) = usage.between(HostScan(0, {}), HostScan(1, consumers | login(0)), 5)
        return use.memory_bytes, use.programs[0].processes, use.gpus, use.idle_gpus, use.gpu_memory_bytes

    assert guests(GpuShare(5, 10), GpuShare(6, 20)) == (2 * MIB, 2, 2, 1, 30)
    assert guests(GpuShare(0, 10), GpuShare(None, None)) == (2 * MIB, 2, 2, None, None)


def test_a_crowded_hosts_report_fits_a_message_and_keeps_the_busiest_users_programs():
    programs = (ProgramUse(path="/" * 400, name="a", cpu_cores=0, memory_bytes=0),) * 20
    users = [
        UserUse(kind="login", user=str(n), cpu_cores=n, memory_bytes=0, programs=programs)
        for n in range(5000)
    ]
    data = usage.encoded(HostUsage(interval_seconds=1, users=tuple(users)))
    sent = msgspec.json.decode(data, type=HostUsage).users
    assert (len(data) < 2**20 - 1024, len(sent), sent[0]) == (True, 4096, users[-1])


@pytest.mark.parametrize("root", ["", "/", "/user.slice/..", "../x", "/sys/fs/cgroup/user.slice"])
def test_a_root_that_is_no_cgroup_of_users_is_refused(root):
    with pytest.raises(SubletError, match=r"warden\.root.*like /user\.slice"):
        load.load(flags={"warden.root": root})


@pytest.mark.parametrize(("text", "message"), [('{"v": 2}', "newer Sublet"), ("{", "delete it")])
def test_a_file_that_cannot_be_read_stops_the_warden_with_the_cause(tmp_path, text, message):
    (tmp_path / "warden.json").write_text(text)
    with pytest.raises(SubletError, match=message):
        saved_limits.SavedLimits(str(tmp_path), "root")


def test_a_directory_server_that_hangs_or_forgets_holds_nothing_up():
    alice, thaw = Account(1000, "alice", ("staff",)), threading.Event()
    answers = iter([alice, None])

    def look_up(uid):
        return next(answers, None) if uid == 1000 else thaw.wait() and None

    with mock.patch.multiple(user_lookup, _look_up=look_up, _FRESH_SECONDS=0, _WAIT_SECONDS=0.01):
        known = user_lookup.UserLookup()
        until(lambda: known.of([1000]))
        assert known.of([1000, 1001]) == {1000: alice}
        thaw.set()
        assert until(lambda: known.of([1001])) == {1001: Account(1001, "1001")}
        assert known.of([1000]) == {1000: alice}


class TestEnforcer:
    """On real cgroups, with no broker. `make test-systemd` runs these on v2."""

    @pytest.fixture(autouse=True)
    def _set_up(self, user_slices, tmp_path):
        self.users = [user_slices.add(uid) for uid in (54321, 54322)]
        self.kept = saved_limits.SavedLimits(str(tmp_path), user_slices.root)
        known = user_lookup.UserLookup()
        until(lambda: len(known.of(it.uid for it in self.users)) == 2)
        self.enforcer = Enforcer(
            Slices(user_slices.root, 1000),
            known,
            GpuUsers(str(tmp_path)),
            self.kept,
            schema.Warden(enforce=True),
        )

    def ask(self, sequence, *asked, age=0):
        self.enforcer.take(Entry(sequence, encode(HostLimits(0, asked)), 0, age), saved_limits.now().clock)
        return self.reconcile()

    def reconcile(self):
        self.enforcer.reconcile()
        return [it.cpu_limit for it in self.users]

    def test_both_limits_are_written_harmlessly_and_put_back(self):
        user = self.users[0]
        user.cpu_limit = 1.5
        holder = user.hold(60)
        assert self.ask(1, limit(user.name, cpu_cores=0.5, memory_bytes=MIB)) == [0.5, None]
        assert 60 * MIB < user.memory_limit < 128 * MIB
        assert self.ask(2) == [1.5, None]
        assert (user.memory_limit, holder.poll(), user.oom_kills) == (None, None, 0)

    def test_a_full_disk_lifts_limits_and_sets_no_new_one(self):
        assert self.ask(1, limit("54321", cpu_cores=1)) == [1, None]
        with mock.patch(
            "sublet.host.paths.write_atomically", side_effect=OSError(28, "No space left on device")
        ):
            assert self.ask(2, limit("54322", cpu_cores=1)) == [None, None]
        assert "No space left" in self.enforcer.applied[0].obstacle
        assert self.reconcile() == [None, 1]
        assert [it["uid"] for it in json.loads(self.kept.path.read_text())["earlier"]] == [54322]

    def test_an_entry_heard_again_does_not_start_its_limits_again(self):
        assert self.ask(1, limit(None, cpu_cores=1, until=600), age=601) == [None, None]
        assert self.ask(1, limit(None, cpu_cores=1, until=600)) == [None, None]

    def test_a_broker_that_lost_the_key_ends_only_limits_that_have_no_end(self):
        assert self.ask(1, limit("54321", cpu_cores=1, until=600), limit("54322", cpu_cores=1)) == [1, 1]
        self.enforcer.take(None, saved_limits.now().clock)
        assert self.reconcile() == [1, None]
