"""Clients and executors whose cluster moves or is slow, and whose input has no end."""

import asyncio
import itertools
import re
import socket
import threading
import time
from urllib.parse import urlsplit

import pytest
import uvloop

import sublet
from sublet.auth.credentials import from_url
from sublet.bus.connection import Bus
from sublet.client import connection
from sublet.contracts import scheduler_api
from sublet.contracts.base import encode
from sublet.contracts.rpc import Failure
from sublet.futures import mapping
from tests.support import tasks
from tests.support.cluster import until


@pytest.fixture
def executor(lending):
    made = sublet.Executor(state=lending.state, cwd=lending.folder, idle_timeout="1h")
    yield made
    made.stop()


def test_live_executors_and_clients_follow_a_cluster_that_moves(up, tmp_path):
    from sublet.parsl import SubletExecutor

    cluster = up(window="0", stop_grace=0.2)
    executor = sublet.Executor(1, state=cluster.state, cwd=tmp_path, idle_timeout="1h")
    for_parsl = SubletExecutor(state=cluster.state, cwd=tmp_path, idle_timeout="1h", max_workers=1)
    for_parsl.start()
    try:
        assert for_parsl.submit(abs, {}, -1).result(90) == 1
        running = executor.submit(tasks.held, tmp_path)
        tasks.taken(tmp_path / "started")
        cluster.stop()
        waiting = executor.submit(abs, -2)
        (tmp_path / "go").touch()
        with socket.create_server(("127.0.0.1", urlsplit(cluster.connect["nats_url"]).port)):
            (cluster.state / "secrets.json").unlink()  # so the passwords change too
            cluster.start()
        # An idle worker and a busy one were evicted, and both have the old address.
        assert (running.result(90)[1], waiting.result(90), for_parsl.submit(abs, {}, -3).result(90)) == (
            1,
            2,
            3,
        )
    finally:
        executor.stop()
        for_parsl.shutdown()
    assert cluster.client.jobs(states=["queued", "running"]) == []


def test_an_endless_input_is_refused_and_its_tasks_are_cancelled(executor):
    def endless(item, most):
        yield from itertools.repeat(item, most)
        raise AssertionError("it read on")

    with pytest.raises(sublet.SubletError, match=r"over 1 GiB.*buffersize"):
        executor.options(priority=1).map(len, endless(b"x" * 2**20, 1100))
    with pytest.raises(sublet.SubletError, match=r"over 1,000,000 items.*buffersize"):
        executor.map(time.sleep, endless(1000, 1_000_001))
    executor.shutdown()  # it would wait for any task that was left


def test_a_range_that_could_never_be_submitted_counts_as_endless(executor, monkeypatch):
    monkeypatch.setattr(mapping, "MAX_ITEMS", 10)
    for length in (10**12, 10**30):
        with pytest.raises(sublet.SubletError, match="may be endless"):
            executor.map(abs, range(length))
    assert list(executor.map(pow, range(20), itertools.repeat(1))) == list(range(20))


def test_with_a_buffersize_an_endless_input_is_read_as_results_are_taken(executor):
    numbers = itertools.count()
    results = executor.map(lambda n: n * n, numbers, buffersize=5)
    assert list(itertools.islice(results, 20)) == [n * n for n in range(20)]
    assert next(numbers) == 25


def test_a_generators_items_are_taken_as_they_were_when_yielded(executor):
    def reused():
        buffer = [0]
        for buffer[0] in range(1200):
            yield buffer
        yield threading.Lock()

    results = executor.map(sum, reused())
    assert list(itertools.islice(results, 1200)) == list(range(1200))
    with pytest.raises(TypeError, match="cannot pickle"):
        next(results)


@pytest.fixture
async def play_scheduler(up):
    """Stops a cluster's scheduler, and answers its clients with a function of the request's name."""
    cluster = up(gpus=1)
    cluster.keep_down("scheduler")
    hub = await Bus.connect(from_url(cluster.url_of("hub")), "test")

    async def reply(message, answer):
        await hub.publish(message.reply, encode(await answer(message.subject.rpartition(".")[2])))

    async def start(answer):
        await hub.subscribe("admin.*.*", lambda message: asyncio.ensure_future(reply(message, answer)))
        await hub.flush()
        return sublet.AsyncClient(state=cluster.state)

    yield start
    await hub.close()


async def test_a_request_that_is_always_too_fast_gives_up(play_scheduler, monkeypatch):
    async def answer(_):
        return Failure("too_fast", "you are over the limit of requests a second; slow down")

    monkeypatch.setattr(connection, "_REQUEST_SECONDS", 0.5)
    async with await play_scheduler(answer) as client, asyncio.timeout(10):
        with pytest.raises(sublet.Unreachable, match="over the limit"):
            await client.gpus()


async def test_a_slow_request_pings_with_the_cheapest_request(play_scheduler):
    heard, pinged = [], asyncio.Event()

    async def answer(name):
        heard.append(name)
        if name == "list_gpus":
            await pinged.wait()
        pinged.set()
        return scheduler_api.Gpus(())

    async with await play_scheduler(answer) as client:
        assert (await client.gpus(), heard) == ([], ["list_gpus", "get_caller"])


async def test_the_scheduler_says_each_parts_version_and_what_it_does_not_know(lending):
    def all_running():
        found = lending.client.fleet_status().services
        return all(it.running for it in found) and found

    services = await asyncio.to_thread(until, all_running)
    async with sublet.AsyncClient(state=lending.state) as client:
        versions = {it.name: it.version for it in services}
        assert re.fullmatch(r"2\.\d+\.\d+", versions.pop("nats"))
        assert versions == dict.fromkeys(["scheduler", "storage", "sensor", "executor"], sublet.__version__)
        with pytest.raises(sublet.SubletError, match="upgrade the scheduler"):
            await client.ask(scheduler_api.GetCaller(v=2))


def test_a_connection_that_breaks_with_bytes_unsent_is_known_to_be_closed(lending):
    async def break_off():
        bus = await Bus.connect(from_url(lending.connect["nats_url"]), "test", seconds=10)
        await bus.nats._send_command(b"PING\r\n")
        bus.nats._transport._io_writer.transport.abort()
        await asyncio.wait_for(bus.closed.wait(), 20)

    uvloop.run(break_off())
