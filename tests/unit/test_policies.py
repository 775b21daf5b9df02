"""The policy service's decisions. Arbiter's known faults each have a test here or in the integration tests."""

import tomllib
from pathlib import Path

import msgspec
import pytest

from sublet import SubletError
from sublet.contracts.base import encode
from sublet.contracts.policies import ExplainLimits, ListViolations, Pardon, Record, Tier
from sublet.contracts.usage import Applied, GpuPenalty, HostUsage, Limit, ProgramUse, UserUse
from sublet_policy import records as policy_records
from sublet_policy.engine import explain, penalties
from sublet_policy.engine.evaluator import Evaluator, EvaluatorRules, Row
from sublet_policy.engine.queries import Queries
from sublet_policy.engine.usage_windows import UsageWindows
from sublet_policy.inputs import policy_file
from tests.unit.test_formats import STORED, contains

EXAMPLE = tomllib.loads((Path(__file__).parents[2] / "examples/policy.toml").read_text())["policy"][0]
ON_GPUS = {"hosts": None, "penalty": {"duration": "1h", "tiers": [{"max_gpus": 1, "share": 0.5}]}}
BASE = dict.fromkeys(["above", "window", "lookback", "grace", "penalty"])
GIB = 2**30


def parse(*changes):
    """The example, once for each set of changes. None leaves a key out."""
    tables = [{key: it for key, it in (EXAMPLE | change).items() if it is not None} for change in changes]
    return policy_file.parse({"policy": tables}, "test")


def evaluator_of(*changes, **rules):
    evaluator = Evaluator(EvaluatorRules(**rules), UsageWindows())
    evaluator.apply(parse(*changes or [{}]), "admin", 0)
    return evaluator


def use(cores=2.0, user="alice", **rest):
    return UserUse(**{"kind": "login", "user": user, "cpu_cores": cores, "memory_bytes": GIB} | rest)


def program(path, cores, name=None):
    return ProgramUse(path=path, name=name or Path(path).name, cpu_cores=cores, memory_bytes=0)


def feed(evaluator, first, last, *users, hosts=("login1",), **report):
    """A report each minute, delivered twice."""
    for minute in range(first, last + 1):
        for host in hosts * 2:
            evaluator.observe(host, HostUsage(interval_seconds=60, users=users, **report), minute * 60)
        evaluator.tick(minute * 60)
    return [(it.start_s / 60, it.duration_s / 60, it.tier) for it in evaluator.violations.values()]


def test_the_worked_example_and_one_who_never_stops_keeps_the_last_tier():
    found = [(start - 10, *rest) for start, *rest in feed(evaluator_of(), 0, 400, use())]
    assert found == [(0, 30, 1), (35, 60, 2), (100, 90, 3), (195, 90, 3), (290, 90, 3), (385, 90, 3)]


@pytest.mark.parametrize(("again", "expected"), [(330, (334, 60, 2)), (500, (504, 30, 1))])
def test_one_who_stopped_is_judged_by_the_lookback_alone(again, expected):
    evaluator = evaluator_of()
    feed(evaluator, 0, 210, use())
    feed(evaluator, 211, again - 1)
    assert feed(evaluator, again, again + 10, use())[4:] == [expected]


@pytest.mark.parametrize(("cores", "count"), [(0.95, 0), (0.950001, 1)])
def test_a_violation_is_strictly_above_the_threshold(cores, count):
    assert len(feed(evaluator_of(), 0, 39, use(cores))) == count


@pytest.mark.parametrize(("minutes", "count"), [(4, 0), (5, 1)])
def test_a_burst_is_averaged_over_the_window(minutes, count):
    evaluator = evaluator_of()
    feed(evaluator, 0, 20)
    feed(evaluator, 21, 20 + minutes, use())
    assert len(feed(evaluator, 21 + minutes, 60, use(0))) == count


def test_frequent_reports_give_the_same_average_in_bounded_memory():
    evaluator = evaluator_of({"above": {"cpu_cores": 9}})
    for tenth in range(20_000):
        evaluator.observe("login1", HostUsage(interval_seconds=0.1, users=(use(tenth % 4),)), tenth / 10)
    (recent,) = evaluator.meters.windows.values()
    assert recent.averages(evaluator.policies["login-cpu"], 1999.9) == {
        "cpu_cores": pytest.approx(1.5, rel=1e-3)
    }
    assert len(recent._series["cpu_cores"].pieces) < 130


def test_missing_data_makes_no_violation_and_lifts_nothing():
    evaluator = evaluator_of()
    assert feed(evaluator, 0, 30, use(None)) == []
    assert feed(evaluator, 90, 95, use(64)) == feed(evaluator, 200, 209, use(64)) == []
    assert feed(evaluator, 210, 210, use(64)) == [(210, 30, 1)]
    evaluator.tick(240 * 60 - 1)
    assert [it.until for it in penalties.on_host(evaluator, "login1")] == [240 * 60]
    evaluator.tick(240 * 60)
    assert penalties.on_host(evaluator, "login1") == ()


def test_either_threshold_is_enough():
    evaluator = evaluator_of({"above": {"cpu_cores": 4, "memory": "512MiB"}})
    feed(evaluator, 0, 10, use())
    assert evaluator.violations[1].reason.startswith("1 GiB of memory on average over 10m")


@pytest.mark.parametrize(
    ("programs", "count"),
    [
        ([program("/usr/bin/rsync", 1.5), program("/usr/bin/vim", 0.5)], 0),
        ([program(f"/opt/small{n}", 0.5) for n in range(4)], 1),
        ([program("/home/alice/rsync", 2)], 1),
        ([program(None, 2, name="/usr/bin/rsync")], 1),
    ],
    ids=["exempt", "the rest are summed before the threshold", "a name is not trusted", "nor with no path"],
)
def test_exempt_programs(programs, count):
    evaluator = evaluator_of({"exempt": {"programs": ["/usr/bin/rs*"]}})
    assert len(feed(evaluator, 0, 20, use(programs=tuple(programs)))) == count


def test_exempt_users_and_groups_and_other_hosts_and_kinds():
    evaluator = evaluator_of({"exempt": {"users": "bob", "groups": ["staff"]}})
    users = use(), use(user="bob"), use(user="carol", groups=("staff",)), use(user="dave", kind="guest")
    feed(evaluator, 0, 20, *users, hosts=("login1", "gpu-login1"))
    assert [(it.user, it.host) for it in evaluator.violations.values()] == [("alice", "login1")]


def test_offences_count_on_each_host_and_limits_hold_on_all_that_are_covered():
    evaluator = evaluator_of(
        {}, BASE | {"name": "all", "base": {"cpu_cores": 3}, "exempt": {"users": ["root"]}}
    )
    feed(evaluator, 0, 45, use())
    assert feed(evaluator, 46, 56, use(), hosts=("login2",))[2] == (56, 30, 1)
    assert penalties.on_host(evaluator, "login3") == (
        Limit(user=None, cpu_cores=3, policy="all", but_users=("root",)),
        Limit(user="alice", cpu_cores=2, memory_bytes=4 * GIB, until=105 * 60, policy="login-cpu"),
        Limit(user="alice", cpu_cores=4, until=86 * 60, policy="login-cpu"),
    )
    assert (penalties.on_host(evaluator, "gpu1"), penalties.on_gpus(evaluator)) == ((), ())
    (held,) = explain.explain(evaluator, "alice", ["login3"], 56 * 60).limits
    assert (held.limits, held.until) == (Tier(cpu_cores=2, memory_bytes=4 * GIB), 86 * 60)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hosts": "login1", "users": "alice"}, True),
        ({"users": "alice"}, False),
        ({"hosts": "login1"}, False),
    ],
)
def test_only_a_policy_that_writes_out_host_and_user_names_them(change, named):
    evaluator = evaluator_of(change)
    feed(evaluator, 0, 10, use())
    assert [it.named for it in penalties.on_host(evaluator, "login1")] == [named]


def test_a_watcher_records_and_tells_and_limits_nothing():
    evaluator = evaluator_of({"watcher": True}, channels=("mail",))
    assert (feed(evaluator, 0, 10, use()), list(evaluator.pending_notices)) == ([(10, 30, 1)], [1])
    assert penalties.on_host(evaluator, "login1") == ()


def test_a_pardon_lifts_at_once_spares_the_same_use_and_is_no_offence():
    evaluator = evaluator_of({"grace": 0})
    feed(evaluator, 0, 12, use())
    (ended,) = Queries(evaluator, "admin", True, 720).pardon(Pardon(1, reason="a deadline")).violations
    assert (ended.state, ended.note, penalties.on_host(evaluator, "login1")) == (
        "pardoned",
        "by admin: a deadline",
        (),
    )
    assert Queries(evaluator, "admin", True, 720).pardon(Pardon(1)).code == "not_found"
    assert feed(evaluator, 13, 30, use())[1:] == [(22, 30, 1)]


@pytest.mark.parametrize(
    ("change", "state"),
    [
        ({"name": "other"}, "withdrawn"),
        ({"watcher": True}, "withdrawn"),
        ({"hosts": "gpu.*"}, "withdrawn"),
        ({"exempt": {"groups": "staff"}}, "withdrawn"),
        ({"window": "1h"}, "active"),
    ],
)
def test_a_penalty_does_not_outlive_its_policy(change, state):
    evaluator = evaluator_of()
    feed(evaluator, 0, 10, use(groups=("staff",)))
    evaluator.apply(parse(change), "admin", 601)
    assert evaluator.violations[1].state == state


def test_applying_the_same_policy_again_loses_no_measurements():
    evaluator = evaluator_of()
    feed(evaluator, 0, 8, use())
    evaluator.apply(parse({"advice": "Use the queue."}), "admin", 480)
    assert feed(evaluator, 9, 10, use()) == [(10, 30, 1)]


def test_a_policy_makes_no_more_than_so_many_violations_at_once():
    evaluator = evaluator_of(max_active_per_policy=2)
    assert len(feed(evaluator, 0, 20, *(use(user=f"u{n}") for n in range(5)))) == 2
    assert "policy.max_active" in explain.problem(evaluator, evaluator.policies["login-cpu"], 1200)


@pytest.mark.parametrize(("idle", "count"), [(1, 1), (0, 0), (None, 0)])
def test_a_lease_that_leaves_its_gpu_idle(idle, count):
    evaluator = evaluator_of(ON_GPUS | {"above": {"idle_gpus": 0.9}})
    feed(evaluator, 0, 10, use(kind="guest", gpus=1, idle_gpus=idle))
    expected = GpuPenalty(user="alice", max_gpus=1, share=0.5, until=4200, policy="login-cpu")
    assert (penalties.on_gpus(evaluator), penalties.on_host(evaluator, "login1")) == ((expected,) * count, ())


def restarted(evaluator, now):
    records = msgspec.json.decode(encode(evaluator.take(with_tallies=True).write), type=list[Record])
    return Evaluator(EvaluatorRules(), UsageWindows(), records, now)


def test_a_budget_is_summed_over_hosts_and_outlasts_a_restart():
    evaluator, four = (
        evaluator_of(ON_GPUS | {"above": {"gpu_hours": 8}, "window": "7d"}),
        use(kind="guest", gpus=4),
    )
    assert feed(evaluator, 1, 30, four, hosts=("a", "b")) == []
    evaluator = restarted(evaluator, 3000 * 60)
    assert feed(evaluator, 3001, 3040, four, hosts=("a", "b")) == [(3031, 60, 1)]
    assert evaluator.violations[1].host is None
    evaluator.forget_old(10 * 86400)
    assert [it.user for it in evaluator.take().drop] == ["alice"]


def test_a_restart_keeps_limits_grace_and_offences():
    evaluator = evaluator_of()
    feed(evaluator, 0, 20, use())
    again = restarted(evaluator, 1200)
    assert (penalties.on_host(again, "login1"), again.take().write) == (
        penalties.on_host(evaluator, "login1"),
        [],
    )
    assert feed(again, 21, 50, use()) == [(10, 30, 1), (45, 60, 2)]


def test_old_violations_go_unless_they_count_or_are_untold_or_are_the_newest():
    for channels, day, kept in [((), 0.1, [1, 2]), ((), 2, [2]), (("mail",), 2, [1, 2])]:
        evaluator = evaluator_of(keep_seconds=60, channels=channels)
        feed(evaluator, 0, 45, use())
        evaluator.tick(day * 86400)
        evaluator.forget_old(day * 86400)
        assert list(evaluator.violations) == kept


def test_a_querys_rows_are_held_to_the_policys_scope():
    evaluator = evaluator_of({"above": None, "query": "q", "exempt": {"users": "bob", "groups": "staff"}})
    names = ["alice", "bob", "carol", "dave", "erin"]
    feed(evaluator, 0, 0, use(), use(user="bob"), use(user="carol", groups=("staff",)), use(user="erin"))
    rows = [Row({"host": "login1", "user": it}, float("nan") if it == "erin" else 2) for it in names]
    rows += [Row({"host": "gpu1", "user": "alice"}, 2), Row({"user": "alice"}, 2)]
    evaluator.observe_query(evaluator.policies["login-cpu"], rows * 2, 60)
    assert [(it.user, it.host) for it in evaluator.violations.values()] == [("alice", "login1")]
    assert "sum by (host, user)" in evaluator.failures["login-cpu"]


def test_the_explanation_says_why_a_limit_does_or_does_not_hold():
    evaluator = evaluator_of({"exempt": {"groups": "staff"}})
    users = use(), use(0.5, "bob"), use(user="carol", groups=("staff",))

    def said(user, minute):
        found = explain.explain(evaluator, user, ["login1"], minute * 60)
        return " / ".join([*(str(it.obstacle) for it in found.limits), *(it.reason for it in found.findings)])

    assert said("alice", 0) == "no warden reports from a host that it covers"
    feed(evaluator, 0, 4, *users)
    assert said("alice", 4) == "not judged for 6m more, until a whole window has been seen"
    feed(evaluator, 5, 10, *users)
    assert said("alice", 10).startswith(
        "the host's warden only reports, and sets no limits / violation 1 is at"
    )
    assert said("bob", 10) == "0.5 cores on average over 10m, against a threshold of 0.95 cores"
    assert said("carol", 10) == "the group staff is exempt"
    assert said("dave", 10) == "they have used nothing on its hosts of late"
    feed(evaluator, 11, 11, *users, enforcing=True, applied=(Applied(user="alice", obstacle="an owner"),))
    assert said("alice", 11).startswith("an owner / ")
    assert said("alice", 20).startswith("the host's warden does not report")
    feed(evaluator, 41, 41, *users)
    assert said("alice", 41) == "in grace for 4m more, after violation 1 (expired)"


def test_a_user_is_told_nothing_of_another():
    evaluator = evaluator_of({"exempt": {"users": ["carol"]}}, {"name": "for-bob", "users": ["bob"]})
    feed(evaluator, 0, 10, use(), use(user="bob"))
    hers = Queries(evaluator, "alice", False, 600)
    assert (
        hers.violations(ListViolations("bob")).code
        == hers.explain(ExplainLimits("bob"), []).code
        == "forbidden"
    )
    told = encode(
        [hers.violations(ListViolations()), hers.policies(), hers.explain(ExplainLimits(), ["login1"])]
    )
    assert (b'"alice"' in told, b'"bob"' in told, b"carol" in told) == (True, False, False)


def test_a_long_list_of_violations_comes_in_pages_that_fit_a_message():
    evaluator = evaluator_of()
    feed(evaluator, 0, 10, *(use(user=f"u{n}") for n in range(2000)))
    answers = Queries(evaluator, "admin", True, 600)
    first = answers.violations(ListViolations())
    second = answers.violations(ListViolations(before=first.violations[-1].id))
    assert (first.more, second.more, len(encode(first)) < 2**20) == (True, False, True)
    assert [it.id for it in first.violations + second.violations] == list(range(2000, 0, -1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"windw": "1m"}, "unknown key 'windw'; did you mean window"),
        ({"window": "soon"}, "window: 'soon' is not a duration"),
        ({"hosts": "login*"}, r"write \.\* where"),
        ({"hosts": "login[1"}, "not a regular expression"),
        ({"above": {"cpu": 1}}, "above: unknown key 'cpu'"),
        ({"above": {"cpu_cores": float("nan")}}, "above.cpu_cores"),
        ({"above": {"cpu_cores": True}}, "true is not a number"),
        ({"above": {}}, "give one of above, query and base"),
        ({"query": "up"}, "give one of above, query and base"),
        ({"penalty": None}, "watcher = true"),
        ({"penalty": {"tiers": [{"cpu_cores": 1}, {"memory": 4}]}}, "tiers.2.memory: it is 4 bytes"),
        ({"penalty": {"tiers": [{"memory": 0}]}}, "tiers.1.memory: .*greater than 0"),
        ({"above": {"memory": 16}}, "above.memory: it is 16 bytes"),
        ({"above": {"gpu_memory": "16"}}, "above.gpu_memory: it is 16 bytes"),
        ({"hosts": "login1, login2"}, r'like \["login1", "login2"\]'),
        ({"exempt": {"users": "olga,bob"}}, "would be read as one name"),
        ({"exempt": {"users": ["@staff"]}}, "goes in exempt.groups"),
        ({"penalty": {"tiers": [{"cpu_cores": 0}]}}, "tiers.1.cpu_cores"),
        ({"penalty": {"tiers": [{}]}}, "limits nothing"),
        ({"penalty": {"tiers": [{"cpu_cores": 1, "max_gpus": 1}]}}, "make a policy for each"),
        ({"exempt": {"programs": ["rsync"]}}, "any program can take a name"),
        ({"above": None, "base": {"cpu_cores": 1}}, "leave out grace, lookback, penalty, window"),
        (ON_GPUS | {"above": {"gpu_hours": 1}, "window": None}, "the period of the budget"),
        ({"users": []}, "leave it out to cover everybody"),
    ],
)
def test_a_fault_in_a_policy_is_named(change, message):
    with pytest.raises(SubletError, match=f"policy 'login-cpu': .*{message}"):
        parse(change)


@pytest.mark.parametrize(
    "document", [{}, {"policy": EXAMPLE}, {"policies": []}, {"policy": [1]}, {"policy": [EXAMPLE] * 2}]
)
def test_a_file_of_the_wrong_shape_never_passes_for_an_empty_one(document):
    with pytest.raises(SubletError, match=r"^test"):
        policy_file.parse(document, "test")


def test_the_manuals_policies_are_valid():
    blocks = (Path(__file__).parents[2] / "docs/policies.md").read_text().split("```")[1::2]
    documents = [tomllib.loads(it.removeprefix("toml")) for it in blocks if "[[policy]]" in it]
    assert documents[0] == {"policy": [EXAMPLE]}
    assert all(policy_file.parse(it, "the manual") for it in documents)


def test_records_of_version_1_open_whole_and_newer_ones_are_refused():
    lines = (STORED / "v1/policy_records.jsonl").read_bytes().splitlines()
    records = [policy_records.decode(line) for line in lines]
    assert contains(msgspec.json.decode(encode(records)), [msgspec.json.decode(line) for line in lines])
    evaluator = Evaluator(EvaluatorRules(), UsageWindows(), records, 1200)
    assert (
        len(evaluator.policies),
        list(evaluator.active),
        list(evaluator.pending_notices),
        len(evaluator.tallies),
    ) == (
        2,
        [1],
        [1],
        1,
    )
    for data, message in [(b'{"v": 2, "type": "writ"}', "newer Sublet"), (b'{"v": 1', "damaged")]:
        with pytest.raises(SubletError, match=message):
            policy_records.decode(data)
