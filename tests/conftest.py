import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from sublet import SubletError
from sublet_supervisor.broker import nats_binary
from tests.support import stand_in
from tests.support.cluster import Cluster, clean_environment, remove_cgroups_of
from tests.support.disk import Disk
from tests.support.fleet import Fleet
from tests.support.needs import need_program
from tests.support.warden import UserSlices

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def nats_server(request):
    """One that is installed or cached already, or else one fetched into pytest's own cache."""
    try:
        return nats_binary.find(may_fetch=False, say=print)
    except SubletError:
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(request.config.cache.mkdir("nats"))):
            return nats_binary.find(may_fetch=True, say=print)


@pytest.fixture(autouse=True)
def _apart_from_the_machine(tmp_path):
    """No test can reach a cluster or a node that it did not start."""
    (tmp_path / "nowhere/node").mkdir(parents=True)
    (tmp_path / "nowhere/node/executor.lock").touch()
    env = clean_environment() | {
        "SUBLET_STATE": str(tmp_path / "nowhere"),
        "no_proxy": "127.0.0.1",
        "XDG_CONFIG_HOME": str(tmp_path / "nowhere"),
    }
    with mock.patch.dict(os.environ, env, clear=True):
        yield
    remove_cgroups_of(tmp_path)


def _listeners(request):
    """The HTTP services are a quarter of a cluster's start-up, so only a test marked `http` has them."""
    names = () if request.node.get_closest_marker("http") else ("SUBLET_NODE_LISTEN", "SUBLET_GATEWAY_LISTEN")
    return dict.fromkeys(names, "off")


@pytest.fixture
def up(request, tmp_path, nats_server):
    """Starts a cluster, which is stopped after the test. Its logs are shown if the test fails."""
    clusters = []

    def start(*flags, env=None, **options):
        folder = tmp_path / f"cluster{len(clusters)}"
        folder.mkdir()
        folder.chmod(0o777)
        clusters.append(
            Cluster(folder, nats_server, *flags, env=_listeners(request) | (env or {}), **options)
        )
        return clusters[-1].start()

    yield start
    for cluster in clusters:
        cluster.close()
        print(cluster.logs())
    for cluster in clusters:
        assert not any("Traceback" in log.read_text() for log in cluster.folder.glob("**/*.log"))


@pytest.fixture(scope="module")
def lending(request, tmp_path_factory, nats_server):
    """One cluster of two GPUs for a whole module, whose tests leave it as they found it."""
    cluster = Cluster(
        tmp_path_factory.mktemp("lending"),
        nats_server,
        window="0",
        stop_grace=0.5,
        env=_listeners(request) | {"SUBLET_NODE_CORES": "4"},
    )
    try:
        yield cluster.start()
    finally:
        cluster.close()
    assert "Traceback" not in cluster.logs()


@pytest.fixture
def scratch():
    """A folder that other accounts can enter, and that a sandbox's private /tmp does not hide."""
    with tempfile.TemporaryDirectory(prefix="sublet-test-", dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
        remove_cgroups_of(Path(folder))


@pytest.fixture
def disk(scratch):
    """A filesystem of the test's own. Name it before `up` or `fleet`, so that it is unmounted after them."""
    made = Disk(scratch / "disk")
    yield made
    remove_cgroups_of(made.path)
    made.close()


@pytest.fixture
def fleet(request, scratch, nats_server):
    """Makes a fleet with `sublet init`, and stops it after the test."""
    fleets = []

    def make(**options):
        fleets.append(Fleet(scratch / f"site{len(fleets)}", nats_server, **options))
        fleets[-1].env |= _listeners(request)
        return fleets[-1]

    yield make
    for made in fleets:
        made.close()
        print(made.logs())
    assert not any("Traceback" in log.read_text() for log in scratch.glob("*/*.log"))


@pytest.fixture
def user_slices():
    """A warden's root, made for the test and removed after it with all that runs there."""
    slices = UserSlices()
    yield slices
    slices.close()


@pytest.fixture(scope="session")
def _nvml_library(tmp_path_factory):
    need_program("cc", "gcc libc6-dev")
    return stand_in.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(tmp_path, _nvml_library):
    """Makes a stand-in NVIDIA driver with so many GPUs."""
    return lambda count: stand_in.StandIn(tmp_path / "driver", _nvml_library, count)
