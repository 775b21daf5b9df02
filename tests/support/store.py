"""Ways to damage a broker's store, and to see what `sublet up` then does."""

import os
import shutil

from tests.support.cluster import SUBLET, until

# Each run leaves a line, so that a job that ran twice shows.
RECORD = ["sh", "-c", 'echo "$SUBLET_JOB_ID" >> runs; echo "job $SUBLET_JOB_ID"']


def stream(store, name):
    return store / "jetstream/hub/streams" / name


def blocks(store, name):
    return sorted(stream(store, name).glob("msgs/*.blk"), key=lambda path: int(path.stem))


def cut(path, count=10):
    os.truncate(path, path.stat().st_size - count)


def remove(path):
    """Remove a file or folder. It is renamed first, since a running broker would keep making files in it."""
    gone = path.rename(path.with_name(".gone"))
    if gone.is_dir():
        shutil.rmtree(gone)
    else:
        gone.unlink()


def refusal(cluster):
    """Check that `sublet up` refuses to start, and return its message."""
    done = cluster.sublet("up", "--simulate", "1")
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


def accept_loss(cluster):
    """Starts the cluster once with the flag, and then as usual, which must need it no more."""
    process = cluster.spawn(SUBLET, "up", "--simulate", "1", "--observe", "--accept-loss")
    assert "Sublet is up" in process.stdout.readline()
    process.terminate()
    assert process.wait() == 0
    cluster.start()


def said(cluster):
    return cluster.log.read_text()


def runs(cluster):
    return (cluster.folder / "runs").read_text().split()


def states(client):
    return {job.id: job.state for job in until(lambda: [client.jobs()])[0]}


def run_a_new_job(cluster):
    """Run a job, check that its command really ran, and return its id."""
    done = cluster.sublet("run", "--", "sh", "-c", 'echo "new $SUBLET_JOB_ID"; exit 7')
    assert (done.returncode, done.stdout.split()[:1]) == (7, ["new"]), done.stderr
    return done.stdout.split()[1]
