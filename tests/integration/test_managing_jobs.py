"""Grids, filters, holds, updates and `logs --tail`, from the command line."""

import signal

from tests.support.cluster import SUBLET, until

WAIT_FOR = "until test -e {}; do sleep 0.02; done"


def printed(output):
    return [line for line in output.splitlines() if not line.startswith("[sublet]")]


def test_a_held_grid_outlives_the_scheduler_and_only_its_released_tasks_run(lending):
    cluster, client = lending, lending.client
    gate = client.submit(["sh", "-c", WAIT_FOR.format("go")], cwd=cluster.folder)
    flags = ["--grid", "lr=0.1,0.01", "--grid", "bs=8,16", "--keep", "out/{lr}-{bs}", "--name", f"grid{gate}"]
    script = "echo first; echo lr={lr} bs={bs} | tee out/{lr}-{bs}/result"
    grid = cluster.sublet("submit", *flags, "--after", gate, "--", "sh", "-c", script).stdout.strip()
    assert cluster.sublet("hold", "--name", f"grid{gate}").stdout == f"held 1 job: {grid}\n"
    assert cluster.json("update", grid, "--priority", -2, "--time", "1h")["job_ids"] == [grid]
    (cluster.folder / "go").touch()
    client.wait(gate)
    cluster.signal("scheduler", signal.SIGKILL)
    assert until(lambda: client.why(grid)).reason.endswith(f"sublet release {grid}")

    assert cluster.sublet("release", f"{grid}_3-9").returncode == 0
    assert [(it["state"], it["ttl_seconds"]) for it in cluster.json("wait", f"{grid}_3-4")] == [
        ("succeeded", 3600)
    ] * 2
    assert (cluster.folder / "out/0.01-8/result").read_text() == "lr=0.01 bs=8\n"
    rows = cluster.sublet("jobs", f"{grid}_2-3").stdout.splitlines()[1:]
    assert [("lr=0.1 bs=16" in it, "held by" in it) for it in rows] == [(True, True), (False, False)]
    cancelled = cluster.sublet("cancel", grid, "--state", "queued").stdout
    assert cancelled == f"cancelled 2 waiting tasks of job {grid}\n"
    tails = cluster.output(grid, tail=1)
    assert tails.startswith(f"[sublet] task {grid}_3 lr=0.01 bs=8\n")
    assert printed(tails) == ["lr=0.01 bs=8", "lr=0.01 bs=16"]


def test_the_tail_reaches_into_earlier_attempts_and_is_followed_without_a_gap(lending):
    cluster = lending
    script = f"seq 30000; test $SUBLET_ATTEMPT = 2 || exit 1; {WAIT_FOR.format('go')}; echo new"
    job_id = cluster.client.submit(["sh", "-c", script], cwd=cluster.folder, retries=1)
    until(lambda: cluster.output(job_id).count("\n30000\n") == 2)
    assert printed(cluster.output(job_id, tail=30001)) == ["30000", *map(str, range(1, 30001))]
    assert printed(cluster.output(job_id, tail=2, attempt=1)) == ["29999", "30000"]
    follower = cluster.spawn(SUBLET, "logs", "-f", "--tail", "1", job_id)
    assert follower.stdout.readline() == "30000\n"
    (cluster.folder / "go").touch()
    assert printed(follower.stdout.read()) == ["new"]
