"""Each entry of the state folder is made missing, empty and cut short, while stopped and while running.

The sweep walks the folder, so it covers a file as soon as Sublet makes one. `make sweep` runs every case.
`make test` damages each entry in one way, chosen by a seed. Where a case takes a restart, it runs only five in each area.
"""

import os
import random
import re
import shutil
import stat
from contextlib import suppress

import pytest

from tests.support.cluster import Cluster, alive, all_beneath, until

EVERY_CASE = bool(os.environ.get("SWEEP_EVERY_CASE"))
RESTARTS_IN_SHORT, CASES_IN_SHORT, STREAM_CASES_IN_SHORT = 3, 8, 3
DAMAGES = ("missing", "empty", "cut short")
# It commits a checkpoint, says its PID, and stays until it is told to finish.
GUEST = """
    cd "$SUBLET_CHECKPOINT_DIR" && echo "$SUBLET_ATTEMPT" > draft && mv draft saved
    echo $$ > "$0/pid.new" && mv "$0/pid.new" "$0/pid"
    while ! test -e "$0/finish"; do sleep 0.05; done
"""


def kind_of(path, state):
    """An entry's path without the ids in it, which differ from one run to the next."""
    name = re.sub(r"(claims/|obs/|simulated/\d+_)[^/]+", r"\1ID", str(path.relative_to(state)))
    return re.sub(r"(ID/)[0-9a-f]{16}$|[0-9a-f]{12}|lease_\w+|\d+", "N", name)


def can_be(damage, path):
    with suppress(FileNotFoundError):
        found = path.lstat()
        if damage == "cut short":
            return stat.S_ISREG(found.st_mode) and found.st_size > 1
        is_empty = not any(path.iterdir()) if path.is_dir() else path.is_file() and not found.st_size
        return damage == "missing" or not is_empty
    return False


def make(damage, path):
    """Sublet may be replacing the entry at the same moment."""
    with suppress(FileNotFoundError):
        if path.is_dir():
            for doomed in [path] if damage == "missing" else list(path.iterdir()):
                shutil.rmtree(doomed, ignore_errors=True) if doomed.is_dir() else doomed.unlink(
                    missing_ok=True
                )
        elif damage == "missing" or path.is_socket():
            path.unlink()
            if damage == "empty":
                path.touch()
        else:
            size = path.stat().st_size
            os.truncate(path, 0 if damage == "empty" else max(size - 10, size // 2))


class Sweep:
    """GPU 0 is claimed, and a job for both GPUs waits behind that claim. A guest runs on GPU 1."""

    def __init__(self, folder, nats_server):
        self.outside, self.signals = folder / "outside", folder / "signals"
        for name in ("home", "tmp", "project/empty", "project/node/claims"):
            (self.outside / name).mkdir(parents=True)
        self.signals.mkdir()
        env = {
            "HOME": self.outside / "home",
            "TMPDIR": self.outside / "tmp",
            "SUBLET_SCHEDULER_RESERVE_AFTER": "1h",
        }
        env |= dict.fromkeys(["SUBLET_NODE_LISTEN", "SUBLET_GATEWAY_LISTEN"], "off")
        self.cluster = Cluster(
            self.outside,
            nats_server,
            window="0",
            stop_grace=0.2,
            env={name: str(it) for name, it in env.items()},
        )
        self.state, self.client = self.cluster.state, self.cluster.client
        # Each job that was acknowledged, by id, with its command.
        self.jobs = {}
        self.refusals = 0

    def outside_the_state_folder(self):
        paths = [
            it
            for it in all_beneath(self.outside)
            if not it.is_relative_to(self.state) and it.name != "up.log"
        ]
        return {(it, it.lstat().st_mode, it.lstat().st_mtime_ns) for it in paths}

    def said(self):
        return (self.outside / "up.log").read_text()

    def submit(self, *command, **options):
        job_id = until(lambda: self.client.submit(command, cwd="/", **options))
        assert job_id not in self.jobs, "an id was given twice"
        self.jobs[job_id] = command
        return job_id

    def set_the_scene(self):
        for signal in self.signals.iterdir():
            signal.unlink()
        self.owner = self.cluster.hold("--strict", "--gpu=0")
        self.waiting = self.submit("echo", f"after job {len(self.jobs)}", gpus=2)
        self.running = self.submit("sh", "-c", GUEST, str(self.signals))
        until((self.signals / "pid").exists, "the guest")
        until(lambda: self.client.job(self.running).snapshot, "the snapshot")

    def start(self, damaged):
        """If Sublet will not start, it must name the damaged entry, and its advice must work. Returns what it said."""
        (self.outside / "up.log").write_text("")
        try:
            self.cluster.start()
            return ""
        except AssertionError:
            said = self.said()
        self.refusals += 1
        named = [it.rstrip(",;.:)") for it in re.findall(rf"{re.escape(str(self.state))}/\S+", said)]
        assert any(damaged.is_relative_to(it) or it.startswith(str(damaged)) for it in named), said
        assert "Traceback" not in said
        if "--accept-loss" in said:
            self.cluster.start("--accept-loss")
        else:
            assert "delete it" in said
            damaged.unlink()
            self.cluster.start()
        return said

    def check(self, said=""):
        """The claim held, no job was lost without a word, and the cluster works."""
        known = {job.id: job for job in until(lambda: [self.client.jobs()])[0]}
        for job_id in self.jobs.keys() - known.keys():
            assert "--accept-loss" in said, f"job {job_id} was lost silently"
            del self.jobs[job_id]
        assert {job_id: known[job_id].command for job_id in self.jobs} == self.jobs
        assert self.owner.pid in [claim.pid for claim in until(self.client.claims)]
        until(
            lambda: [gpu for gpu in self.client.gpus() if (gpu.index, gpu.state) == (0, "claimed")],
            "the claim",
        )
        if self.waiting in self.jobs:
            assert not [it for it in until(lambda: self.client.job(self.waiting)).attempts if it.started_at]
        (self.signals / "finish").touch()
        self.owner.kill()
        self.owner.communicate()
        fresh = self.submit("sh", "-c", f"echo {(word := os.urandom(4).hex())}; exit 7")
        assert until(lambda: self.client.wait(fresh, timeout=60)).exit_code == 7
        output = until(lambda: self.cluster.output(fresh))
        assert output.startswith(f"{word}\n") or ("output is missing" in output and "damaged" in self.said())
        for job_id in {self.waiting, self.running} & self.jobs.keys():
            job = until(lambda: self.client.wait(job_id, timeout=60))  # noqa: B023
            assert job.state == "succeeded" or ("--accept-loss" in said and "sublet retry" in job.reason), job
        until(lambda: self.cluster.sublet("status").returncode == 0, "every service, after any restart")

    def while_stopped(self, pick):
        self.set_the_scene()
        self.cluster.stop()
        # A claim that is made while Sublet is down has a file.
        second_owner = self.cluster.hold("--gpu=0")
        case = pick()
        make(*case) if case else None
        said = self.start(case[1] if case else self.state)
        assert second_owner.pid in [claim.pid for claim in until(self.client.claims)]
        second_owner.kill()
        second_owner.communicate()
        self.check(said)
        return case

    def while_running(self, pick):
        self.set_the_scene()
        pid, said = int((self.signals / "pid").read_text()), ""
        if case := pick():
            make(*case)
        with self.cluster.claim([1]) as held:
            assert (held.confirmed, alive(pid)) == (True, False)
        self.check()
        if case and (EVERY_CASE or "broker" in case[1].parts):  # the damage may show only at the next start
            self.set_the_scene()
            self.cluster.stop()
            said = self.start(case[1])
            self.check(said)
        return case


@pytest.fixture
def sweep(tmp_path, nats_server):
    made = Sweep(tmp_path, nats_server)
    yield made
    made.cluster.close()
    print(made.cluster.logs())


@pytest.mark.slow
@pytest.mark.timeout(3600 if EVERY_CASE else 400)
@pytest.mark.parametrize("area", ["node", "broker", "the rest"])
@pytest.mark.parametrize("when", ["while_stopped", "while_running"])
def test_sublet_recovers_or_names_the_file(sweep, when, area):
    done, dice = set(), random.Random(f"{when} {area}")

    def in_area(path):
        top = path.relative_to(sweep.state).parts[0]
        return (top if top in ("node", "broker") else "the rest") == area and ".damaged" not in path.name

    def pick():
        entries = [it for it in all_beneath(sweep.state) if in_area(it) and it.suffix != ".tmp"]
        cases = {
            (kind_of(it, sweep.state), damage): it
            for it in sorted(entries)
            for damage in DAMAGES
            if can_be(damage, it)
        }
        left = sorted(cases.keys() - done)
        if not EVERY_CASE:
            kinds = {kind for kind, _ in done}
            enough = sum("streams/" in kind for kind in kinds) >= STREAM_CASES_IN_SHORT
            left = [it for it in left if it[0] not in kinds and not (enough and "streams/" in it[0])]
        if not left:
            return None
        done.add(chosen := dice.choice(left))
        print(f"{chosen[0]} is made {chosen[1]}", flush=True)
        return chosen[1], cases[chosen]

    sweep.cluster.start()
    before = sweep.outside_the_state_folder()
    in_short = RESTARTS_IN_SHORT if when == "while_stopped" or area == "broker" else CASES_IN_SHORT
    while (EVERY_CASE or len(done) < in_short) and getattr(sweep, when)(pick):
        assert sweep.outside_the_state_folder() == before
    print(f"{area}, {when}: {len(done)} cases, of which {sweep.refusals} were refused by name")
    assert len(done) >= (5 if EVERY_CASE else RESTARTS_IN_SHORT)
    assert "Traceback" not in sweep.cluster.logs()
