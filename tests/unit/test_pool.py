"""The pool's rules. Every request and every job event is delivered twice."""

import os
import pickle
import re
import subprocess
import sys
from types import ModuleType

import pytest
from msgspec.structs import replace

from sublet.contracts.jobs import Attempt, Job
from sublet.contracts.relay import Relayed
from sublet.futures import pickling, pool, worker_program
from sublet.futures.encryption import Cipher, new_key, nonce_of
from sublet.futures.pool import (
    Address,
    Cancel,
    Fail,
    Finish,
    Pool,
    Running,
    Send,
    StartWorker,
    StopWorker,
    TimeOut,
)
from sublet.futures.tasks import Kind, Task
from sublet_worker.calls import CallRunner, own_data
from sublet_worker.protocol import (
    ABANDONED,
    PIECE_BYTES,
    Ack,
    Exit,
    Fetch,
    Hello,
    Keep,
    Next,
    Piece,
    Ping,
    Request,
    Work,
)
from tests.support.samples import TRACE

SMALL, LARGE, GANG = Kind(b"small"), Kind(b"large"), Kind(b"gang", gang=True)
BACK = Address("inbox", b"")


def job(*statuses, state="queued", **changes):
    usual = {"lease_id": "", "node": "n1", "gpus": (0,), "gpu_uuids": ("",), "granted_at": 0}
    attempts = tuple(
        Attempt(number=number, status=status, executor_start_id="", **usual)
        for number, status in enumerate(statuses, 1)
    )
    return Job(id="1", user="", state=state, attempts=attempts, submitted_at=0, traceparent=TRACE, **changes)


def work(task):
    return Send(BACK, Work(Piece(task, 0, b"call"), 4))


def result(task, data=b"result", **flags):
    return Next(Piece(task, 0, data), **flags)


class Bench:
    def __init__(self, tasks=0, kind=SMALL, max_workers=None):
        self.pool, self.now = Pool(max_workers, idle_seconds=30), 0
        self.started = [effect for task in range(tasks) for effect in self.submit(task, kind)]

    def submit(self, task, kind=SMALL, call=b"call", **options):
        return self.pool.submit(Task(task, kind, call, **options), self.now)

    def request(self, worker, body=None, attempt=1, rank=0):
        request = Request("1", attempt, rank, body or Next())
        first, again = (self.pool.handle_request(worker, request, BACK, self.now) for _ in range(2))
        assert all(isinstance(effect, Send) for effect in again)
        return first

    def changed(self, worker, record):
        first, again = (self.pool.job_changed(worker, record, self.now) for _ in range(2))
        assert again == []
        return first

    def after(self, seconds):
        self.now += seconds
        first, again = self.pool.tick(self.now), self.pool.tick(self.now)
        assert again == []
        return first


def test_a_result_is_taken_once_and_its_request_gets_the_next_task():
    bench = Bench(2)
    assert bench.request(1) == [Running(0, True), work(0)]
    assert bench.request(1, result(0)) == [Finish(0, b"result"), Running(1, True), work(1)]
    assert bench.request(1, result(0)) == [work(1)]
    assert bench.request(1, result(1)) == [Finish(1, b"result")]
    assert bench.request(1, result(1)) == [Send(BACK, Ack())]
    assert bench.submit(2) == [Running(2, True), work(2)]


def test_repeated_and_late_pieces_do_not_damage_a_result():
    bench = Bench()
    bench.submit(0, call=b"a" * PIECE_BYTES + b"end")
    bench.request(1)
    assert bench.request(1, Fetch(0, PIECE_BYTES)) == [Send(BACK, Piece(0, PIECE_BYTES, b"end"))]
    for piece in (Piece(0, 0, b"ab"), Piece(0, 2, b"cd"), Piece(0, 0, b"ab"), Piece(9, 4, b"xx")):
        assert bench.request(1, piece) == [Send(BACK, Ack())]
    assert bench.request(1, Next(Piece(0, 4, b"e"))) == [Finish(0, b"abcde")]


def test_tasks_go_by_priority_then_age_and_an_evicted_one_keeps_its_place():
    bench = Bench(2)
    bench.request(1)
    bench.submit(2, priority=1)
    assert bench.changed(1, job("preempted")) == [Running(0, False)]
    assert bench.request(1, attempt=2)[-1] == work(2)
    assert bench.request(1, result(2), attempt=2)[-1] == work(0)


def test_a_new_attempt_that_speaks_before_its_job_event_takes_over_and_the_old_one_is_sent_away():
    bench = Bench(1)
    bench.request(1)
    assert bench.request(1, attempt=2) == [Running(0, False), Running(0, True), work(0)]
    assert bench.changed(1, job("lost")) == []
    assert bench.request(1, result(0, b"late")) == [Send(BACK, Exit())]
    assert bench.request(None) == [Send(BACK, Exit())]
    assert bench.request(1, result(0), attempt=2) == [Finish(0, b"result")]


def test_a_job_that_the_scheduler_holds_back_is_replaced():
    bench = Bench(1)
    assert bench.changed(1, job(*["preempted"] * 3, quick_evictions=3)) == [StopWorker(1)]
    assert bench.after(0) == [StartWorker(2, SMALL)]


def test_workers_double_with_the_backlog_and_few_are_queued_at_once():
    bench, counts, workers = Bench(100), [], [1]
    for _ in range(4):
        workers += [effect.worker for effect in bench.after(0)]
        counts.append(len(workers))
        for worker in workers:
            bench.request(worker)
    assert counts == [2, 4, 8, 8 + pool.MAX_QUEUED]


def test_a_queued_worker_goes_when_the_backlog_does_and_an_idle_one_after_its_time():
    bench = Bench(2)
    bench.after(0)
    for body in (Next(), result(0), result(1)):
        bench.request(1, body)
    assert bench.after(1) == [StopWorker(2)]
    assert bench.after(29) == [Send(BACK, Exit()), StopWorker(1, told_to_exit=True)]
    assert bench.pool.empty


def test_an_idle_worker_makes_way_for_a_kind_that_is_kept_waiting():
    for max_workers, wait, start in [(None, pool.GPU_WAIT_SECONDS, []), (1, 0, [StartWorker(2, LARGE)])]:
        bench = Bench(1, max_workers=max_workers)
        bench.request(1)
        bench.request(1, result(0))
        bench.submit(1, LARGE)
        assert bench.after(wait) == [Send(BACK, Exit()), StopWorker(1, told_to_exit=True), *start]


def test_a_death_fails_only_the_task_that_was_running():
    bench = Bench(2)
    bench.request(1)
    died = job("failed", state="failed", reason="killed", exit_code=137)
    assert bench.changed(1, died) == [Fail((0,), 1, "ended during this task: killed"), StopWorker(1)]
    assert bench.after(0) == [StartWorker(2, SMALL)]


def test_a_task_is_not_blamed_for_a_worker_that_lost_its_executor_or_grew_too_old():
    for ending in (job("failed", state="failed", exit_code=ABANDONED), job("expired", state="expired")):
        bench = Bench(2)
        bench.request(1)
        bench.request(1, result(0))
        assert bench.changed(1, ending) == [Running(1, False), StopWorker(1)]
    bench.after(0)
    bench.request(2)
    assert bench.changed(2, replace(ending, reason="cap"))[0] == Fail((1,), 2, "ended during this task: cap")


def test_a_failure_to_start_fails_the_backlog_only_if_no_other_worker_can_serve_it():
    broken = job("failed", state="failed", reason="exit 1", exit_code=1)
    assert Bench(2).changed(1, broken) == [Fail((0, 1), 1, "could not start: exit 1"), StopWorker(1)]
    bench = Bench(2)
    bench.after(0)
    bench.request(1)
    assert bench.changed(2, broken) == [StopWorker(2)]
    assert (bench.after(1), bench.after(pool.BACKOFF_SECONDS)) == ([], [StartWorker(3, SMALL)])


def test_a_worker_that_never_asks_for_a_task_is_given_up():
    bench = Bench(1)
    assert bench.after(2 * pool.LOADING_SECONDS) == []
    bench.changed(1, job("running"))
    failure, stop = bench.after(pool.LOADING_SECONDS)
    assert (failure.tasks, stop) == ((0,), StopWorker(1))


def test_a_timeout_counts_from_the_latest_start_and_a_cancel_ends_the_worker():
    bench = Bench()
    bench.submit(0, timeout_seconds=10)
    bench.request(1)
    bench.after(9)
    bench.request(1, attempt=2)
    assert (bench.after(9), bench.after(1)) == ([], [TimeOut(0, 10), StopWorker(1)])
    bench.submit(1)
    bench.request(2)
    assert [bench.pool.cancel(1, SMALL, 0) for _ in range(2)] == [[StopWorker(2)], []]


def with_three_at_once():
    bench = Bench(4)
    bench.submit(4, timeout_seconds=1)
    bench.request(1)
    extras = (Piece(2, 0, b"call"), Piece(3, 0, b"call"))
    assert bench.request(1, result(0, batch_size=9))[-1] == Send(BACK, Work(Piece(1, 0, b"call"), 4, extras))
    return bench


def test_quick_tasks_share_a_message_and_a_slow_one_gives_back_those_behind_it():
    first = Piece(1, 0, b"one")
    effects = with_three_at_once().request(1, result(3, earlier=(first, Piece(2, 0, b"two"))))
    assert effects[:3] == [Finish(1, b"one"), Finish(2, b"two"), Finish(3, b"result")]
    bench = with_three_at_once()
    assert bench.request(1, Keep((first,), 2)) == [Finish(1, b"one"), Running(3, False), Send(BACK, Ack())]
    assert bench.request(1, result(2)) == [Finish(2, b"result"), Running(3, True), work(3)]
    assert bench.request(1, Keep((first,), 2)) == [Send(BACK, Ack())]


def test_when_a_worker_with_several_tasks_dies_each_runs_again_alone_and_a_cancel_spares_the_others():
    bench = with_three_at_once()
    died = job("failed", state="failed", exit_code=139)
    assert bench.changed(1, died) == [*(Running(task, False) for task in (1, 2, 3)), StopWorker(1)]
    bench.after(0)
    assert bench.request(2, Next(batch_size=9)) == [Running(1, True), work(1)]
    assert with_three_at_once().pool.cancel(2, SMALL, 0) == [
        Running(1, False),
        Running(3, False),
        StopWorker(1),
    ]


def test_a_spent_worker_gets_no_other_task():
    bench = Bench(2)
    bench.request(1)
    told_to_exit = [Send(BACK, Exit()), StopWorker(1, told_to_exit=True)]
    assert bench.request(1, result(0, spent=True)) == [Finish(0, b"result"), *told_to_exit]


def test_a_gang_s_task_ends_with_its_job_so_a_rank_that_lost_an_evicted_peer_is_not_believed():
    for ending, second, expected in [
        (job("released", state="succeeded"), result(0, b"one"), [Finish(0, b"zero"), StopWorker(1)]),
        (
            job("failed", state="failed"),
            result(0, b"error", failed=True),
            [Finish(0, b"error"), StopWorker(1)],
        ),
        (job("preempted"), result(0, b"error", failed=True), [Running(0, False)]),
    ]:
        bench = Bench(1, GANG)
        assert [bench.request(1, rank=rank)[-1] for rank in (1, 0)] == [work(0)] * 2
        assert bench.request(1, second, rank=1) == bench.request(1, result(0, b"zero")) == [Send(BACK, Ack())]
        assert bench.changed(1, ending) == expected


def test_a_slow_set_up_or_initializer_has_no_deadline():
    for kind, body in [(SMALL._replace(prepares=True), Ping()), (SMALL, Hello())]:
        bench = Bench(1, kind)
        bench.changed(1, job("running", state="running"))
        bench.request(1, body)
        assert bench.pool.tick(10 * pool.LOADING_SECONDS) == []


def test_workers_that_fail_slowly_and_in_turn_do_not_keep_tasks_waiting_for_ever():
    bench, failed = Bench(9), []
    for worker in range(1, pool.MAX_FAILED_STARTS + 1):
        bench.pool.tick(bench.now)
        bench.changed(worker + 1, job("running", state="running"))
        assert failed == []
        failed += [it for it in bench.changed(worker, job("failed", state="failed")) if isinstance(it, Fail)]
        bench.now += pool.BACKOFF_SECONDS
    assert [it.tasks for it in failed] == [tuple(range(9))]


def test_the_first_task_outlasts_cancel_futures_only_if_its_worker_gets_a_gpu():
    waiting, placed = Bench(1), Bench(1)
    placed.changed(1, job("running", state="running"))
    for bench in (waiting, placed):
        bench.pool.cancel_unless_a_gpu_is_free(0, 0)
    assert (waiting.pool.tick(0), placed.pool.tick(1)) == ([], [])
    assert waiting.pool.tick(1) == [Cancel(0), StopWorker(1)]
    placed.request(1)
    assert placed.changed(1, job("preempted")) + placed.pool.tick(60) == [Running(0, False)]


def test_a_message_decrypts_only_with_its_key_and_a_reply_only_for_its_request():
    ours, request = Cipher(new_key()), Relayed("1", 1, b"next")
    encrypted = ours.encrypt_request(request)
    reply = ours.encrypt_reply(b"ack", nonce_of(encrypted))
    assert (ours.decrypt_request(encrypted), ours.decrypt_reply(reply, nonce_of(encrypted))) == (
        request,
        b"ack",
    )
    assert ours.decrypt_reply(reply, nonce_of(ours.encrypt_request(request))) is None
    others = Cipher(new_key()).encrypt_request(request)
    assert [ours.decrypt_request(it) for it in (others, reply, encrypted[:-1], b"")] == [None] * 4


@pytest.mark.parametrize(
    ("python", "advice"),
    [("cpython-27", "use the same minor version"), (sys.implementation.cache_tag, "too old.*upgrade them")],
)
def test_a_worker_with_another_python_or_no_relay_says_so(python, advice):
    boot = worker_program.boot(False).replace(sys.implementation.cache_tag, python)
    env = os.environ | {worker_program.BOOT_VARIABLE: boot}
    ran = subprocess.run(worker_program.command(None, {}), env=env, capture_output=True, text=True)
    assert ran.returncode == 1
    assert re.fullmatch(f"sublet: .*{advice}.*\n", ran.stderr)


def test_a_worker_imports_from_its_copy_of_the_folder_and_from_its_own_environment(monkeypatch, tmp_path):
    (tmp_path / "src").mkdir()
    installed = ["/usr/lib/python311.zip", "/usr/lib/python3.11", "/p/.venv/lib/python3.11/site-packages"]
    monkeypatch.setattr(sys, "path", ["/p/src", "/p/not-sent", "/project", *installed])
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    job = {"sync": "/p", "setup": "uv sync"}
    call = pickling.pack((eval, ("__import__('sys').path",), {}), worker_program.imports(None, job))
    monkeypatch.setenv("SUBLET_SYNC_SOURCE", "/p")
    monkeypatch.setenv("SUBLET_SYNC_DIR", str(tmp_path))
    sys.path[:] = ["code", "/own"]
    result, _ = CallRunner(own_data).run(call.data)
    monkeypatch.undo()
    assert pickle.loads(result) == ["code", f"{tmp_path}/src", "/p/not-sent", "/project", "/own"]
    assert worker_program.command(None, job)[0] == "python3"
