"""Clusters that one test leaves running for the next, since starting one costs more than most tests do."""

import json
import shutil
import signal

from sublet.host import processes
from tests.support.cluster import Cluster, alive, remove_cgroups_of, until

# Even an idle cluster takes some CPU from the tests.
_MOST_RUNNING = 4


class SharedClusters:
    """At most one running cluster for each set of options."""

    def __init__(self, make_folder, nats_server):
        self._make_folder, self._nats_server = make_folder, nats_server
        # By their options, with the least recently used first.
        self._running = {}
        self._in_use = set()

    def get(self, **options):
        key = json.dumps(options, sort_keys=True)
        self._in_use.add(key)
        if key in self._running:
            self._running[key] = self._running.pop(key)
            return self._running[key]
        if len(self._running) == _MOST_RUNNING:
            self._stop(next(iter(self._running)))
        self._running[key] = Cluster(self._make_folder(), self._nats_server, **options)
        return self._running[key].start()

    def end_test(self, passed):
        """Reset the clusters that the test used. One that may be in an unknown state is stopped."""
        while self._in_use:
            key = self._in_use.pop()
            cluster, reusable = self._running[key], False
            try:
                if passed:
                    _reset(cluster)
                    cluster.assert_no_traceback()
                    reusable = True
            finally:
                print(cluster.logs())
                if not reusable:
                    self._stop(key)

    def close(self):
        for key in list(self._running):
            self._stop(key)

    def _stop(self, key):
        cluster = self._running.pop(key)
        cluster.close()
        remove_cgroups_of(cluster.folder)
        cluster.assert_no_traceback()


def _reset(cluster):
    """Get every service running, end all jobs, claims and owners, and delete the test's files. History stays."""
    client = cluster.client
    cluster.kill_spawned()
    for pid in (cluster.process.pid, *processes.children(cluster.process.pid)):
        with processes.Handle(pid) as process:
            process.signal(signal.SIGCONT)
    until(
        lambda: all(it.running and alive(it.pid) for it in client.status().services), "every service to run"
    )
    until(lambda: client.claims() == [], "every claim to end")
    if until(lambda: [client.cancel("all")]) != [[]]:
        cluster.claim().acquire().release()  # kills the guests, which would otherwise get their grace
        until(lambda: not client.jobs(states=["queued", "running"]), "every job to end")
    until(lambda: {gpu.state for gpu in client.gpus()} <= {"idle", "harvestable"}, "every GPU to be free")
    for path in set(cluster.folder.iterdir()) - {cluster.state, cluster.log}:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
