"""The warden, on real cgroups that the test makes beneath its own, with a real broker."""


import pytest

from sublet.contracts.usage import Applied, Limit
from tests.support.cluster import until
from tests.support.warden import HOG, Hub, start_warden

MIB = 2**20


def limit(user, **values):
    return Limit(user=user and user.name, policy="test", **values)


def use_of(report, name, kind="login"):
    return next((it for it in report.users if (it.user, it.kind) == (name, kind)), None)


def obstacle(words):
    return lambda report: next((it for it in report.applied if words in (it.obstacle or "")), None)


@pytest.fixture
def site(fleet):
    """A broker with its streams made, and nothing else running."""
    made = fleet(nodes=("n1", "n2"), users=())
    made.start_broker("b1")
    made.start_scheduler()
    Hub.of_fleet(made, "n2").ask()
    return made


def test_a_hog_is_throttled_drift_is_repaired_and_earlier_values_come_back(site, user_slices):
    user, exempt, system = user_slices.add(), user_slices.add(54321), user_slices.add(999)
    user.file("cpu.cfs_quota_us").write_text("150000")
    user.file("memory.limit_in_bytes").write_text(str(512 * MIB))
    hub = Hub.of_fleet(site)
    start_warden(site, user_slices)
    user.start(HOG)

    everyone = limit(None, cpu_cores=0.5, memory_bytes=1024 * MIB, but_users=(exempt.name,))
    hub.ask(everyone, limit(user, cpu_cores=0.05))
    # A limit never loosens what was set before.
    hub.until_report(
        lambda it: it.applied == (Applied(user=user.name, cpu_cores=0.05, memory_bytes=512 * MIB),)
    )
    assert user.cores_while_throttled() == pytest.approx(0.05, rel=0.4)
    assert (exempt.cpu_limit, system.cpu_limit) == (None, None)

    user.file("cpu.cfs_quota_us").write_text("-1")
    until(lambda: user.cpu_limit == 0.05, "the drift to be repaired")

    hub.write(b"not JSON")
    until(lambda: "the last ones stand" in site.logs())
    assert user.cpu_limit == 0.05

    hub.ask(everyone)
    until(lambda: user.cpu_limit == 0.5)
    late = user_slices.add(54322)
    until(lambda: (late.cpu_limit, late.memory_limit) == (0.5, 1024 * MIB), "a new login to be limited")

    site.stop("warden-n1")
    assert (user.cpu_limit, user.memory_limit, late.cpu_limit, late.memory_limit) == (
        1.5,
        512 * MIB,
        None,
        None,
    )
