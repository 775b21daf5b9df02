"""The fixtures that all tests may use, and the order in which tests run."""

import os
from functools import partial
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from sublet import SubletError
from sublet.host import paths
from sublet_supervisor.broker import nats_binary
from tests.support import s3, stand_in
from tests.support.cluster import NO_HTTP, Cluster, clean_environment, remove_cgroups_of
from tests.support.disk import Disk
from tests.support.fleet import Fleet, scratch_folder
from tests.support.needs import need_program
from tests.support.shared_clusters import SharedClusters
from tests.support.warden import UserSlices

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_SHARED_CLUSTERS = pytest.StashKey[SharedClusters]()
# Tests only read it.
_USERS_CACHE = os.path.dirname(paths.cache_dir())


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marker
def pytest_collection_modifyitems(items):
    """Mark the tests that need a cluster, and order all tests so that the workers finish together.

    Slow tests go first and unit tests last. A module's tests that share a cluster go to one worker.
    """
    for item in items:
        if "nats_server" in item.fixturenames:
            item.add_marker("cluster")
        if "shared" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))

    def turn(item):
        markers = {marker.name for marker in item.iter_markers()}
        return "slow" not in markers, "xdist_group" not in markers, "cluster" not in markers

    items.sort(key=turn)


@pytest.fixture(scope="session")
def nats_server(request):
    """The path of a nats-server that is installed or cached, or else is fetched into pytest's own cache."""
    try:
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=_USERS_CACHE):
            return nats_binary.find(may_fetch=False, say=print)
    except SubletError:
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(request.config.cache.mkdir("nats"))):
            return nats_binary.find(may_fetch=True, say=print)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """No test writes to ~/.cache, and nor does a cluster that several tests share."""
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture(autouse=True)
def _isolated_environment(tmp_path):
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
    return {} if request.node.get_closest_marker("http") else NO_HTTP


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
        cluster.assert_no_traceback()


@pytest.fixture(scope="session")
def _shared_clusters(request, tmp_path_factory, nats_server):
    clusters = SharedClusters(partial(tmp_path_factory.mktemp, "shared"), nats_server)
    request.config.stash[_SHARED_CLUSTERS] = clusters
    yield clusters
    clusters.close()


@pytest.fixture
def shared(request, _shared_clusters):
    """Like `up`, but returns a cluster that earlier tests with the same options have used, and keeps it for later ones.

    The test may kill or freeze services, and leave jobs, claims and files behind. It must not count on the first job
    id or on an empty history, nor leave a drain, a quarantine or damage that Sublet does not repair.
    """
    failures = request.session.testsfailed
    yield lambda env=None, **options: _shared_clusters.get(env=_listeners(request) | (env or {}), **options)
    _shared_clusters.end_test(passed=request.session.testsfailed == failures)


@pytest.fixture
def lending(shared):
    """A shared cluster of two GPUs and four cores, with no idle window."""
    return shared(window="0", stop_grace=0.5, env={"SUBLET_NODE_CORES": "4"})


@pytest.fixture(autouse=True)
def _stop_shared_clusters_when_unused(request):
    if "shared" not in request.fixturenames and _SHARED_CLUSTERS in request.config.stash:
        request.config.stash[_SHARED_CLUSTERS].close()


@pytest.fixture
def scratch():
    with scratch_folder() as folder:
        yield folder


@pytest.fixture
def disk(scratch):
    """A filesystem of the test's own. Name it before `up` or `fleet`, so that it is unmounted after them."""
    made = Disk(scratch / "disk")
    yield made
    remove_cgroups_of(made.path)
    made.close()


@pytest.fixture
def bucket(scratch):
    """An S3 server. Name it before `fleet`, so that it is stopped after that."""
    with s3.running(scratch / "s3") as server:
        yield server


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
    for made in fleets:
        made.assert_no_traceback()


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
