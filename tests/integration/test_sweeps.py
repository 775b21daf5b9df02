"""Sweeps, from the command line."""

import json
import os
import pty
import signal
import subprocess

from tests.support.cluster import SUBLET, until


def test_a_sweep_from_a_file_of_lines_is_one_row_and_only_its_failures_are_retried(up):
    cluster = up()
    (cluster.folder / "lines.txt").write_text("a b\n$(bad)\nc\n")
    script = 'echo "$SUBLET_TASK_ID:$1"; test "$1" != c -o -e mended'
    done = cluster.sublet("run", "--each-line", "lines.txt", "--", "sh", "-c", script, "sh", "{}")
    assert (done.returncode, done.stdout) == (1, "1:a b\n2:$(bad)\n3:c\n")
    (row,) = cluster.sublet("jobs").stdout.splitlines()[1:]
    assert (row.split()[:2], row.endswith("2 succeeded, 1 failed")) == (["1[3]", "failed"], True)
    assert [it["id"] for it in cluster.json("jobs", "--array", 1, "--state", "failed")] == ["1_3"]

    (cluster.folder / "mended").touch()
    cluster.signal("scheduler", signal.SIGKILL)
    again = until(lambda: cluster.client.retry(1, failed=True))
    assert cluster.sublet("wait", again).returncode == 0
    assert cluster.sublet("logs", again).stdout.splitlines()[:2] == [f"[sublet] task {again}_3", "3:c"]
    assert f"name one, like {again}_3" in cluster.sublet("logs", again, "--attempt", "1").stderr


def test_a_job_file_a_key_a_dependency_and_a_progress_bar(up):
    cluster = up()
    job = {
        "command": ["sh", "-c", "until test -e go$0; do sleep 0.02; done", "{}"],
        "array": "1-2",
        "key": "k",
    }
    (cluster.folder / "job.json").write_text(json.dumps(job))
    assert [cluster.sublet("submit", "job.json").stdout for _ in range(2)] == ["1\n"] * 2
    last = cluster.sublet("submit", "--after", "last", "--priority", "-1", "--", "true").stdout.strip()
    assert cluster.client.why(last).reason == "it runs after job 1"

    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [SUBLET, "wait", "1", last], env=cluster.env, stderr=terminal, stdout=terminal
    ) as waiting:
        (cluster.folder / "go1").touch()
        seen = b""
        while b"[######..............] 1/3" not in seen:
            seen += os.read(screen, 4096)
        (cluster.folder / "go2").touch()
    assert (waiting.returncode, len(cluster.client.jobs())) == (0, 2)


def test_a_hundred_thousand_lines_are_one_submission(up):
    cluster = up(gpus=1)
    job_id = cluster.client.submit(["echo", "{}"], each_line=[f"--seed={n}" for n in range(100_000)])
    cluster.until_job(job_id, lambda job: job.array.succeeded >= 3)
    cluster.signal("scheduler", signal.SIGKILL)
    assert until(lambda: cluster.client.job(f"{job_id}_100000")).command == ("echo", "--seed=99999")
    cluster.client.cancel(job_id)
    array = cluster.client.wait(job_id).array
    assert (job_id, array.succeeded + array.cancelled) == ("1", 100_000)
