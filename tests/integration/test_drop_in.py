"""Programs that were written for `ProcessPoolExecutor`, with that one name changed."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest

import sublet
from sublet.contracts.base import encode
from sublet.contracts.relay import TICKET_VARIABLE, Ticket
from sublet.host import processes
from sublet_worker import boot
from tests.support import tasks
from tests.support.cluster import alive, until
from tests.support.needs import need, need_program, need_root

# It has no `__main__` guard.
SCRIPT = """
import functools, json, multiprocessing, os, pathlib, sys
from sublet import Executor as ProcessPoolExecutor

print("the script runs")
MODEL, LOADS, NAME, FACTOR = None, 0, None, 3

class Item:
    def __init__(self, value): self.value = value

def set_up(name):
    global NAME
    NAME = os.environ["NAME"] = name

@functools.cache
def triple(item): return Item(item * FACTOR)

def predict(x):
    global MODEL, LOADS
    if MODEL is None:
        MODEL, LOADS = 10, LOADS + 1
    return x * MODEL, LOADS, NAME, os.environ["NAME"], sys.argv[1:]

def in_a_pool(method):
    print("pool", method)
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map(triple, [1, 2])

with ProcessPoolExecutor(1, None, set_up, ("ada",)) as executor:
    predicted = list(executor.map(predict, (x for x in range(40))))
    pools = executor.map(in_a_pool, ["fork", "spawn", "forkserver"])
    tripled = [it.value for items in pools for it in items if type(it) is Item]
pathlib.Path(__file__).with_suffix(".json").write_text(json.dumps([predicted, tripled]))
"""


def test_a_script_keeps_its_model_and_gives_its_functions_to_pools(lending, tmp_path):
    (tmp_path / "sweep.py").write_text(SCRIPT)
    script = lending.spawn(sys.executable, tmp_path / "sweep.py", "--fast")
    printed, errors = script.communicate(timeout=200)
    assert printed == "the script runs\npool fork\npool spawn\npool forkserver\n", errors
    result = json.loads((tmp_path / "sweep.json").read_text())
    assert result == [[[x * 10, 1, "ada", "ada", ["--fast"]] for x in range(40)], [3, 6] * 3]


def test_a_module_s_tasks_import_from_its_package(lending, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/rates.py").write_text("BEST = 7")
    (tmp_path / "project/sweep.py").write_text(
        "import sublet\n"
        "def task():\n"
        "    from .rates import BEST\n"
        "    return BEST, __file__\n"
        "print(*sublet.Executor().submit(task).result())"
    )
    module = lending.spawn(sys.executable, "-m", "project.sweep", env={"PYTHONPATH": str(tmp_path)})
    assert module.communicate(timeout=200) == (f"7 {tmp_path}/project/sweep.py\n", "")


def test_a_worker_is_replaced_after_its_tasks_and_each_runs_the_initializer(lending, tmp_path):
    def set_up(folder, large):
        (folder / os.environ["SUBLET_JOB_ID"]).write_text(str(len(large)))

    (notes := tmp_path / "notes").mkdir()
    settings = {"initializer": set_up, "initargs": (notes, bytes(600_000)), "max_tasks_per_child": 3}
    with sublet.Executor(1, state=lending.state, **settings) as executor:
        jobs = [future.result()[0] for future in [executor.submit(tasks.place) for _ in range(5)]]
    assert jobs == [jobs[0]] * 3 + [jobs[3]] * 2
    assert {it.name: it.read_text() for it in notes.iterdir()} == dict.fromkeys(jobs[2:4], "600000")
    assert jobs[2] != jobs[3]


def test_an_initializer_that_fails_breaks_the_executor(lending):
    with sublet.Executor(1, None, divmod, (1, 0), state=lending.state) as executor:
        with pytest.raises(BrokenProcessPool, match=r"initializer failed.*ZeroDivisionError"):
            executor.submit(abs, 1).result()
        with pytest.raises(sublet.WorkerFailed, match="initializer failed"):
            executor.submit(abs, 1)
    assert lending.client.jobs(states=["queued", "running"]) == []


def test_an_interpreter_that_the_node_lacks_is_named_with_what_to_do(lending):
    with sublet.Executor(1, state=lending.state, python="/laptop/python") as executor:
        error = executor.submit(abs, 1).exception()
    assert re.search("not found: /laptop/python\n.*setup=, image= or python=", str(error))


def test_a_relay_refuses_a_bad_ticket_a_huge_request_and_too_many_connections(lending):
    def misuse():
        variables = dict(it.split("=", 1) for it in Path("/proc/self/environ").read_text().split("\0")[:-1])
        folder, name = os.path.split(variables[boot.SOCKET_VARIABLE])
        os.chdir(folder)
        huge, *many = (socket.socket(socket.AF_UNIX) for _ in range(9))
        huge.connect(name)
        huge.send(boot.HEADER.pack(1, 2**31))
        answer = huge.recv(1)
        for it in many:
            it.connect(name)
        return answer, many[-1].recv(1)

    with sublet.Executor(1, state=lending.state) as executor:
        assert executor.submit(misuse).result() == (b"", b"")
    ticket = encode(Ticket(password="", subject="job.submit", key=bytes(32))).decode()
    job = lending.client.run(["true"], env={TICKET_VARIABLE: ticket})
    assert (job.state, "is for sublet.Executor to set" in job.reason) == ("failed", True)


def relays_of(executor_pid):
    children = processes.children(executor_pid)
    return [pid for pid in children if b"sublet_executor.relay" in processes.read(f"/proc/{pid}/cmdline")]


def test_on_a_default_fleet_a_worker_needs_no_network_and_no_sublet(fleet):
    need_root()
    need_program("bwrap", "bubblewrap")
    python = Path(sys.executable).resolve()
    need(python.parts[1] in ("usr", "opt"), "needs a .venv that was made with the system's Python")
    made = fleet(guest_user="nobody").up(gpus=1)

    def look(port):
        with socket.socket() as to_broker:
            refused = to_broker.connect_ex(("127.0.0.1", port)) != 0
        return refused, subprocess.run(
            [sys.executable, "-c", "import sublet"], capture_output=True
        ).returncode

    def stay_once():
        if os.environ["SUBLET_JOB_ID"] == "1":
            print("staying", flush=True)
            os.read(os.pipe()[0], 1)
        return os.getuid()

    port = int(json.loads(made.file_of("alice").read_text())["urls"][0].rpartition(":")[2])
    node = made.pid("n1", "executor")
    with sublet.Executor(1, credentials=made.file_of("alice"), python=python, cwd="/") as executor:
        assert executor.submit(look, port).result() == (True, 1)
        future = executor.submit(stay_once)
        until(lambda: "staying" in made.output("1"))
        os.kill(*relays_of(node), 9)
        assert future.result() == 65534
        (second,) = relays_of(node)
    until(lambda: not alive(second))
