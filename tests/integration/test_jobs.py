"""A researcher's commands, against a real cluster."""

import json
import os
import signal
import sys

import pytest

import sublet
from tests.support.cluster import SUBLET, alive, guest, until
from tests.support.guests import device_names

PYTHON = sys.executable


def test_run_streams_output_and_exits_with_the_jobs_code(shared):
    cluster = shared()
    program = "import os; print('out'); os.system('echo err >&2'); exit(3)"
    (cluster.folder / "my.py").write_text(program)
    path = {"PATH": f"{os.path.dirname(PYTHON)}:/usr/bin:/bin"}
    done = cluster.sublet("run", "--", "python", "my.py", env=path)
    assert (done.returncode, done.stdout) == (3, "out\n")
    (gpu,) = cluster.client.job("last").attempts[0].gpus
    assert done.stderr.endswith(
        f"err\n[sublet] attempt 1 on simulated GPU {gpu} of {cluster.node} failed: exited with code 3\n"
    )
    done = cluster.sublet("run", "--", "printf", "%s", "--help $HOME; é")
    assert (done.returncode, done.stdout, done.stderr) == (0, "--help $HOME; é", "")
    assert cluster.sublet("run", "--", "sh", "-c", "kill -SEGV $$").returncode == 139


def test_output_arrives_while_the_job_runs_and_whole(shared):
    cluster = shared()
    running = cluster.spawn(SUBLET, "run", "--", *guest("waits_for", "go"))
    assert running.stdout.readline().startswith("pids")
    (cluster.folder / "go").touch()
    assert (running.stdout.read(), running.wait()) == ("done\n", 0)
    expected = "".join(f"{number}\n" for number in range(1, 500_001))
    assert cluster.sublet("run", "--", "seq", "500000").stdout == expected
    assert cluster.sublet("logs", "last").stdout.startswith(expected + "[sublet] attempt 1")


def test_a_guest_gets_its_variables_and_none_of_sublets_credentials(up):
    cluster = up(env={"FROM_UP": "yes", "NATS_URL": "nats://admin:hunter2@127.0.0.1:1"})
    (cluster.folder / "work").mkdir()
    flags = ["--gpus", "2", "--cwd", "work", "--env", "A=b=c", "--env", "MINE", "--name", "[red]\x1b[2J"]
    show = "import json, os; print(json.dumps(dict(os.environ, cwd=os.getcwd(), fds=os.listdir('/dev/fd'))))"
    printed = cluster.sublet(
        "run", *flags, "--", PYTHON, "-c", show, env={"MINE": "hush", "VIRTUAL_ENV": "/v"}
    ).stdout
    seen, job = json.loads(printed), cluster.json("job", "last")
    expected = {
        "CUDA_VISIBLE_DEVICES": ",".join(device_names(cluster)),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "SUBLET_JOB_ID": job["id"],
        "SUBLET_ATTEMPT": "1",
        "cwd": str(cluster.folder / "work"),
        "fds": ["0", "1", "2", "3"],
    } | {"A": "b=c", "MINE": "hush", "VIRTUAL_ENV": "/v", "FROM_UP": "yes"}
    assert {name: seen[name] for name in expected} == expected
    secrets = json.loads((cluster.state / "secrets.json").read_text())
    assert not any(
        secret in printed for secret in ("hunter2", secrets["hub"], secrets["node"], secrets["user"])
    )
    for listing in (["jobs"], ["job", "last"], ["jobs", "--json"]):
        shown = cluster.sublet(*listing).stdout
        assert ("hush" in shown, "\x1b" in shown, "[red]" in shown) == (False, False, True)


@pytest.mark.parametrize(
    ("arguments", "code", "reason"),
    [
        (["--", "no-such-program"], 127, "command not found: no-such-program"),
        (["--", "/etc/passwd"], 126, "cannot run /etc/passwd: Permission denied"),
        (
            ["--cwd", "/nowhere", "--", "true"],
            126,
            "cannot enter the working folder /nowhere: No such file or directory; "
            "give --cwd a folder that the job's account can enter on the node, or send your folder with: --sync .",
        ),
    ],
)
def test_a_command_that_cannot_start_fails_with_the_cause(shared, arguments, code, reason):
    cluster = shared()
    done = cluster.sublet("run", *arguments)
    job = cluster.json("job", "last")
    assert (done.returncode, job["state"], job["reason"]) == (code, "failed", reason)
    assert reason in done.stderr


def test_a_waiting_job_says_why_in_run_why_and_jobs(up):
    cluster = up(window="1h")
    waiting = cluster.spawn(SUBLET, "run", "--", "true")
    assert waiting.stderr.readline().startswith("sublet: job 1 is waiting: GPU ")
    for shown in (cluster.json("why", "1"), cluster.json("jobs")[0]):
        assert (shown["state"], " can be lent in " in shown["reason"]) == ("queued", True)
    assert cluster.sublet("why", "1").stdout.count("can be lent in") == 3
    waiting.send_signal(signal.SIGINT)
    assert (waiting.wait(), cluster.client.job(1).state) == (130, "cancelled")


def test_submit_prints_only_the_id_and_wait_exits_with_the_code(shared):
    cluster = shared()
    printed = [cluster.sublet("submit", "--", "sh", "-c", f"exit {code}").stdout for code in (0, 7)]
    good, bad = (job.id for job in cluster.client.jobs(limit=2))
    assert printed == [f"{good}\n", f"{int(good) + 1}\n"]
    assert [cluster.sublet("wait", ids).returncode for ids in (good, "last", f"{good}-{bad}")] == [0, 7, 7]
    assert cluster.json("wait", bad)["exit_code"] == 7
    failed = cluster.json("jobs", "--state", "failed")
    assert ({job["state"] for job in failed}, failed[-1]["id"]) == ({"failed"}, bad)


def test_retries_keep_each_attempts_log(shared):
    cluster = shared()
    job = cluster.client.run(
        ["sh", "-c", 'printf "try $SUBLET_ATTEMPT"; test $SUBLET_ATTEMPT = 3'], retries=2
    )
    assert (job.state, [attempt.exit_code for attempt in job.attempts]) == ("succeeded", [1, 1, 0])
    assert cluster.output(job.id).splitlines()[::2] == ["try 1", "try 2", "try 3"]
    assert cluster.sublet("logs", job.id, "--attempt", "2").stdout == f"try 2\n{job.attempts[1].last_line}"
    assert "it has 1 to 3" in cluster.sublet("logs", job.id, "--attempt", "4").stderr


def test_cancel_takes_lists_and_refuses_an_unknown_id(up):
    cluster = up(gpus=1, stop_grace="0.3s")
    _, pids = cluster.start_guest("stubborn")
    for _ in range(4):
        cluster.client.submit(["true"])
    refused = cluster.sublet("cancel", "2,99")
    assert (refused.returncode, "there is no job '99'" in refused.stderr) == (1, True)
    assert cluster.json("cancel", "2,4-5", "--reason", "typo")["job_ids"] == ["2", "4", "5"]
    assert cluster.client.job(2).reason.endswith(": typo")
    assert cluster.json("cancel", "all")["job_ids"] == ["1", "3"]
    assert ({job.state for job in cluster.client.jobs()}, any(map(alive, pids))) == ({"cancelled"}, False)


def test_a_cancelled_guest_may_save_its_work_even_under_a_wrapper_that_dies(shared):
    cluster = shared()
    job_id = cluster.client.submit(["sh", "-c", '"$@"; true', "sh", *guest("saves_on_sigterm")])
    until(lambda: "pids" in cluster.output(job_id))
    cluster.client.cancel(job_id)
    assert cluster.client.wait(job_id).state == "cancelled"
    assert "saved\n" in cluster.output(job_id)


def test_leases_are_renewed_until_the_jobs_own_limit(up):
    cluster = up(max_lease_ttl="3s")
    unlimited, limited = (
        cluster.client.submit(["sleep", "5"]),
        cluster.client.submit(["sleep", "99"], time="4s"),
    )
    assert (cluster.sublet("wait", limited).returncode, cluster.client.job(limited).state) == (124, "expired")
    assert [attempt.reason for attempt in cluster.client.wait(unlimited).attempts] == ["exited"]
    assert cluster.client.job(limited).reason == "reached its time limit of 4s"


def test_nats_pub_works_as_it_stands_and_bad_submissions_block_nothing(up):
    cluster = up(env={"PATH": f"{os.path.dirname(PYTHON)}:/usr/bin:/bin"})
    (cluster.folder / "x.py").write_text("print('hello')")
    for bad in (b"", b"{", b'{"command": ["true"], "gpu": 1}', b"x" * 200_000, b"x" * 1_040_000):
        cluster.publish("job.submit", bad)
    cluster.publish("job.submit", b'{"command":["python","x.py"],"owner":"alice","ttl_seconds":1800}')
    until(lambda: len(cluster.client.jobs()) == 6)
    job = cluster.client.wait("last")
    assert (job.state, job.owner, job.user != "alice", job.ttl_seconds) == ("succeeded", "alice", True, 1800)
    assert cluster.output(job.id).startswith("hello\n")
    causes = ["not JSON", "not JSON", "did you mean `gpus`", "over the limit", "over the limit"]
    rejected = cluster.client.jobs(states=["rejected"])
    assert all(cause in job.reason for cause, job in zip(causes, rejected, strict=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["submit", "--gpus", "3", "--", "true"], "no node has more GPUs than 2"),
        (["submit", "--gpu-model", "H100", "--", "true"], "the fleet has: Simulated GPU"),
        (["submit", "--gpu-memory", "lots", "--", "true"], "'lots' is not a size"),
        (["run", "python", "-c", "1"], "Put -- before your own command"),
        (["run"], "there is no command"),
        (["logs", "999999"], "there is no job '999999'"),
        (["job", "\udcff"], "not UTF-8"),
        (["unclaim", "\udcff"], "not UTF-8"),
        (["wait", "5-1"], "not a job's id or a range"),
    ],
)
def test_a_mistake_gets_a_message_as_text_or_as_json(shared, arguments, message):
    cluster = shared()
    done = cluster.sublet(*arguments)
    assert (done.returncode != 0, done.stdout, message in done.stderr) == (True, "", True)
    assert message in json.loads(cluster.sublet(*arguments, env={"SUBLET_JSON": "1"}).stdout)["error"]


async def test_the_async_client_pages_through_a_long_listing(up):
    cluster = up("--observe")
    async with sublet.AsyncClient(cluster.connect["nats_url"]) as client:
        ids = [await client.submit(["echo", "x" * 100_000]) for _ in range(25)]
        assert [job.id for job in await client.jobs()] == ids
        assert [job.id for job in await client.jobs(limit=12)] == ids[-12:]
        assert "only observes" in (await client.why(ids[0])).reason
        assert {it.name for it in (await client.status()).services} == {
            "nats",
            "scheduler",
            "storage",
            "sensor",
            "executor",
        }
        with pytest.raises(TimeoutError):
            await client.wait(ids[0], timeout=0.1)
        with pytest.raises(sublet.JobRejected, match="list of words"):
            await client.submit("echo hi")
        assert await client.cancel("all") == ids


def test_both_clients_have_the_same_methods():
    public = [{name for name in vars(kind) if name[0] != "_"} for kind in (sublet.Client, sublet.AsyncClient)]
    assert public[0] == public[1]


def test_following_one_attempt_ends_with_it(shared):
    cluster = shared()
    script = 'echo "try $SUBLET_ATTEMPT"; test $SUBLET_ATTEMPT = 1 && sleep 1 && exit 1; exec sleep 99'
    job_id = cluster.client.submit(["sh", "-c", script], retries=1)
    cluster.until_job(job_id, lambda job: job.attempts)
    lines = cluster.output(job_id, attempt=1, follow=True).splitlines()
    assert (lines[0], len(lines)) == ("try 1", 2)


def test_no_character_is_cut_in_two_and_no_byte_is_lost(shared):
    cluster = shared()
    job = cluster.client.run([PYTHON, "-c", "print('€' * 50_000, end=''); import os; os.write(1, b'\\xe2')"])
    chunks = [chunk for chunk in cluster.client.logs(job.id) if chunk.stream == "stdout"]
    assert "".join(chunk.text for chunk in chunks) == "€" * 50_000 + "\ufffd"
    assert b"".join(chunk.data for chunk in chunks) == "€".encode() * 50_000 + b"\xe2"
