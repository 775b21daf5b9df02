"""`sublet.Executor`, on a real cluster."""

import asyncio
import concurrent.futures
import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

import sublet
from sublet.auth import credentials
from sublet.bus.connection import Bus, NoResponders, Refused
from sublet.contracts import scheduler_api
from sublet.contracts.base import encode
from sublet.contracts.credentials import Credentials
from sublet.contracts.relay import TICKET_VARIABLE, Ticket
from sublet.futures.dispatcher import Dispatcher
from tests.support import guests, tasks
from tests.support.cluster import alive, until
from tests.support.fleet import AS_THIS_USER


@pytest.fixture
def executor(lending):
    made = sublet.Executor(state=lending.state, cwd=lending.folder, idle_timeout="1h")
    yield made
    made.stop()
    assert lending.client.jobs(states=["queued", "running"]) == []


def test_closures_run_on_a_warm_worker_that_keeps_nothing_of_the_last_task(executor, lending, tmp_path):
    def meddle(by):
        os.environ["MEDDLED"] = by
        os.chdir("/")
        return tasks.place()

    def look():
        return os.environ.get("MEDDLED"), os.environ.get(TICKET_VARIABLE), os.getcwd(), tasks.place()

    first = executor.submit(meddle, by="me").result()
    assert executor.submit(look).result() == (None, None, str(lending.folder), first)
    (tmp_path / "added_late.py").write_text("answer = 42")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        assert executor.submit(lambda: __import__("added_late").answer).result() == 42
    assert list(executor.map(lambda n: n * len(first), range(50))) == list(range(0, 100, 2))


def test_100_mb_go_out_and_come_back(executor):
    data = random.Random(0).randbytes(100_000_000)
    assert (executor.submit(lambda it: it[::-1], data).result() == data[::-1]) is True


def test_errors_come_back_with_their_traceback_and_the_worker_lives_on(executor):
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(first)

    def stumble(kind, *arguments):
        raise kind(*arguments)

    before = executor.submit(tasks.place).result()
    error = executor.submit(stumble, KeyError, "lost").exception()
    assert (type(error), error.args) == (KeyError, ("lost",))
    assert "in stumble\n    raise kind(*arguments)\n" in str(error.__cause__)
    assert "Awkward: one" in str(executor.submit(stumble, Awkward, "one", "two").exception())
    assert "cannot pickle" in str(executor.submit(threading.Lock).exception())
    assert "cannot pickle" in str(executor.submit(id, threading.Lock()).exception())
    assert executor.submit(tasks.place).result() == before


def test_an_exit_while_one_result_is_delivered_holds_up_no_other(executor, tmp_path):
    class Exits:
        def __reduce__(self):
            return sys.exit, (3,)

    executor.submit(tasks.held, tmp_path).add_done_callback(sys.exit)
    (tmp_path / "go").touch()
    assert executor.submit(Exits).exception().__cause__.code == 3
    executor.shutdown()


def test_a_worker_that_dies_fails_its_task_with_its_stderr_and_the_next_task_runs(executor):
    def crash():
        print("last words", file=sys.stderr)
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(sublet.WorkerFailed, match=r"(?s)ended during this task.*last words"):
        executor.submit(crash).result()
    exited = executor.submit(sys.exit, 3).exception()
    assert (isinstance(exited, SystemExit), isinstance(exited, sublet.WorkerFailed), exited.code) == (
        True,
        True,
        3,
    )
    assert executor.submit(abs, -1).result() == 1


def test_among_quick_tasks_one_that_is_slow_large_or_fatal_harms_no_other(executor, tmp_path):
    odd = {100: (tasks.held, tmp_path), 200: (bytes, 10**6), 300: (os._exit, 3)}
    futures = [executor.submit(*odd.get(n, (abs, n))) for n in range(400)]
    assert all(future.result() == n for n, future in enumerate(futures) if n not in odd)
    assert (futures[100].running(), futures[200].result() == bytes(10**6)) == (True, True)
    assert isinstance(futures[300].exception(), sublet.WorkerFailed)


def test_options_choose_the_worker_and_an_idle_one_makes_way(executor):
    def devices():
        return len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")), os.environ.get("COLOUR")

    assert executor.submit(devices).result() == (1, None)
    # The first worker would otherwise keep one of the two GPUs.
    assert executor.options(gpus=2).options(env={"COLOUR": "red"}).submit(devices).result() == (2, "red")
    with pytest.raises(sublet.JobRejected, match="no node has more GPUs than 2"):
        executor.options(gpus=3).submit(devices).result()
    for wrong, error in [
        ({"gpu": 1}, TypeError),
        ({"timeout": "soon"}, ValueError),
        ({"gpus": 0}, sublet.JobRejected),
    ]:
        with pytest.raises(error):
            executor.options(**wrong)


def test_cancelling_a_running_task_or_its_timeout_kills_all_that_it_started(executor, tmp_path):
    future = executor.submit(tasks.escaping, tmp_path / "pids")
    pids = tasks.taken(tmp_path / "pids")
    assert (future.running(), future.cancel(), future.cancel()) == (True, True, True)
    assert concurrent.futures.wait([future]).done == {future}
    until(lambda: not any(map(alive, pids)))
    with pytest.raises(TimeoutError, match="stopped at its timeout"):
        executor.options(timeout=0.2).submit(guests.stay).result()


def test_shutting_down_finishes_what_runs_and_cancels_the_rest_if_asked(lending, tmp_path):
    executor = sublet.Executor(1, state=lending.state)
    running, waiting = executor.submit(tasks.held, tmp_path), executor.submit(abs, 1)
    tasks.taken(tmp_path / "started")
    executor.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    (tmp_path / "go").touch()
    executor.shutdown()
    assert (waiting.cancelled(), lending.client.job(running.result(0)[0]).finished) == (True, True)


def test_workers_grow_with_the_backlog_and_give_idle_gpus_back(lending, tmp_path):
    with sublet.Executor(state=lending.state, idle_timeout=0.1) as executor:
        futures = [executor.submit(tasks.held, tmp_path, name) for name in "abc"]
        assert tasks.taken(tmp_path / "a") != tasks.taken(tmp_path / "b")
        (tmp_path / "go").touch()
        assert len({future.result() for future in futures}) in (2, 3)
        until(lambda: not lending.client.jobs(states=["queued", "running"]))
        assert executor.submit(abs, -1).result() == 1


def test_1000_futures_are_right_while_owners_keep_reclaiming(executor, lending, tmp_path):
    """Every hundredth task waits, the first time, for an owner to kill it. Its neighbours die at any point."""

    def square(n):
        if n % 100 == 50 and not (tmp_path / f"tried{n}").exists():
            (tmp_path / f"tried{n}").touch()
            tasks.note(tmp_path / f"stuck{n}", os.getpid())
            guests.stay()
        return n * n

    def finished():
        return all(future.done() for future in futures)

    futures, evicted = [executor.submit(square, n) for n in range(1000)], 0
    while not finished():
        until(lambda: any(tmp_path.glob("stuck*0")) or finished())
        for note in list(tmp_path.glob("stuck*0")):
            note.unlink()
        with lending.claim() as held:
            evicted += held.evicted
    assert [future.result() for future in futures] == [n * n for n in range(1000)]
    assert evicted >= 10


def test_every_rank_runs_a_task_with_a_layout_and_an_eviction_reruns_them_all(executor, lending, tmp_path):
    def rank(fails=None):
        number = os.environ["RANK"]
        if number == fails:
            raise KeyError(number)
        return number, tasks.held(tmp_path, number)[1]

    pair = executor.options(layout={"ranks": 2, "gpus_per_rank": 1})
    with pytest.raises(KeyError, match="1"):
        pair.submit(rank, fails="1").result()
    (tmp_path / "0").unlink(missing_ok=True)
    future = pair.submit(rank)
    pids = tasks.taken(tmp_path / "0") + tasks.taken(tmp_path / "1")
    with lending.claim([1]):
        assert not any(map(alive, pids))
        (tmp_path / "go").touch()
    assert future.result() == ("0", 2)


def test_a_broker_restart_loses_no_task_and_repeats_none(up, tmp_path):
    cluster = up(gpus=1)
    with sublet.Executor(state=cluster.state) as executor:
        running = executor.submit(tasks.held, tmp_path)
        tasks.taken(tmp_path / "started")
        cluster.keep_down("nats")
        later = executor.options(name="another kind").submit(abs, -1)
        (tmp_path / "go").touch()
        cluster.let_recover()
        assert (running.result()[1], later.result(), (tmp_path / "started").exists()) == (1, 1, False)


def test_a_program_waits_for_its_tasks_and_a_killed_one_leaves_no_worker(lending):
    begin = "import sublet, time; executor = sublet.Executor(); "
    polite = lending.spawn(
        sys.executable,
        "-c",
        begin + "executor.submit(abs, -7).add_done_callback(lambda it: print(it.result()))",
    )
    assert (polite.communicate(), lending.client.job("last").finished) == (("7\n", ""), True)
    killed = lending.spawn(
        sys.executable, "-c", begin + "executor.submit(lambda: [print('busy'), time.sleep(170)])"
    )
    job = until(
        lambda: [it for it in lending.client.jobs(states=["running"]) if "busy" in lending.output(it.id)]
    )[0]
    killed.kill()
    assert lending.client.wait(job.id, 60).state == "failed"
    assert "the program that started this worker has gone" in lending.output(job.id)


async def test_a_worker_s_credential_reaches_its_user_s_tasks_and_nothing_else(fleet, monkeypatch):
    made = fleet().up(**AS_THIS_USER)

    tickets, submission_for = [], Dispatcher._submission

    def note_ticket(dispatcher, kind):
        tickets.append((submission := submission_for(dispatcher, kind)).env[TICKET_VARIABLE])
        return submission

    monkeypatch.setattr(Dispatcher, "_submission", note_ticket)

    with (
        sublet.Executor(credentials=made.file_of("alice"), cwd="/") as alices,
        sublet.Executor(credentials=made.file_of("bob"), cwd="/") as bobs,
    ):
        seen = [it.submit(Path("/proc/self/environ").read_text).result() for it in (alices, bobs)]
        alice = credentials.read(made.file_of("alice"), Credentials)
        own, other = (msgspec.json.decode(it, type=Ticket) for it in tickets)
        assert (alice.password in tickets[0], own.password in seen[0]) == (False, False)
        login = replace(alice, user="tasks-alice", password=own.password)
        bus, heard = await Bus.connect(login, "test", seconds=10), []
        job_id = made.client("alice").job("last").id
        for subject, body in {
            "job.submit": b'{"command": ["true"]}',
            "api.get_job": encode(scheduler_api.GetJob(job_id)),
            "api.read_log": encode(scheduler_api.ReadLog(job_id, 1, 0)),
            other.subject: b"",
        }.items():
            with pytest.raises(NoResponders):
                await bus.request(subject, body, 10)
        assert "error" in json.loads(await bus.request("$JS.API.INFO", b"", 10))

        await bus.subscribe(">", heard.append)
        await bus.publish(own.subject, b"not sealed, so ignored")
        await bus.flush()
        assert [it.submit(print, "private").result() for it in (bobs, alices)] == [None, None]
        await bus.publish("done", b"")
        while not any(it.subject == "done" for it in heard):
            await asyncio.sleep(0.01)
        await bus.close()
    assert {it.subject for it in heard if not it.subject.startswith("_INBOX.")} == {own.subject, "done"}
    assert not any(b"private" in it.data for it in heard)
    with pytest.raises(Refused):
        await Bus.connect(replace(login, user="user-alice"), "test", seconds=10)
    with pytest.raises(sublet.SubletError, match="need a user's credentials"):
        sublet.Executor(credentials=made.file_of("n1"))
