"""The router and the pager over a fake bus, and each server's routes against its contracts."""

import asyncio
import inspect
import json
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from msgspec.structs import replace

import sublet
from sublet.bus.connection import Incoming, Refused
from sublet.client.watch import Watch
from sublet.contracts import checkpoints, control_api, health_api, policies, scheduler_api
from sublet.contracts.base import Message, encode
from sublet.contracts.jobs import Job
from sublet.contracts.owner_api import Denied
from sublet.contracts.rpc import PAGE_BYTES, Failure, Request, all_pages, fill_page, unwrap
from sublet.daemon.rpc import Limits, Router, as_denied
from sublet.errors import JobNotFound, SubletError, Unreachable
from sublet_executor.peers.control_socket import ControlSocket
from sublet_policy import routes as policy_routes
from sublet_scheduler.api import routes as scheduler_routes
from sublet_scheduler.api.old_checkpoints import CheckpointStore
from sublet_scheduler.api.queries import Queries
from sublet_scheduler.jobs.quotas import RateLimiter
from sublet_scheduler.state import SchedulerRules, State
from sublet_sensor import routes as sensor_routes
from tests.support.samples import TRACE, at, status
from tools.schemas import requests_in


class Numbers(Message, frozen=True):
    numbers: tuple[int, ...]
    more: bool = False


class Count(Request[Numbers], frozen=True):
    start: int = 0

    def next_page(self, page):
        return replace(self, start=page.numbers[-1] + 1) if page.more else None


def count(_, request):
    return Numbers((request.start, request.start + 1), more=request.start < 4)


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


class FakeBus:
    """Keeps each reply under the number of its request. It refuses a reply of over 1,000 bytes."""

    def __init__(self):
        self.handlers, self.replies, self.sent = {}, {}, 0

    async def subscribe(self, subject, handler):
        self.handlers[subject.partition(".")[0]] = handler

    async def publish(self, subject, data):
        if len(data) > 1000:
            raise Refused("too long")
        self.replies[int(subject)] = data

    def send(self, request, caller="alice", door="api"):
        self.sent += 1
        body = request if isinstance(request, bytes) else encode(request)
        self.handlers[door](Incoming(f"{door}.{caller}.x", body, {}, str(self.sent)))
        return self.sent

    async def raw(self, request, **who):
        number = self.send(request, **who)
        await settle()
        return self.replies[number]

    async def ask(self, request, **who):
        return Count().read_reply(await self.raw(request, **who))


@pytest.fixture
async def serve():
    tasks = []

    async def start(route, *limits, **options):
        bus, router = FakeBus(), Router("the counter", [route], *limits, **options)
        bus.serving = asyncio.create_task(router.serve_bus(bus, users="api.*.*", admins="admin.*.*"))
        tasks.append(bus.serving)
        await settle()
        return bus

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_the_subject_says_who_calls_and_only_an_admin_passes_an_admin_route(serve):
    seen = []
    bus = await serve(Count.route(lambda envelope, _: seen.append(envelope) or Numbers(()), admin=True))
    assert (await bus.ask(Count())).code == "forbidden"
    assert await bus.ask(Count(), caller="a=2Eb", door="admin") == Numbers(())
    assert seen == [("a.b", True, b"")]


async def test_a_rate_limit_is_for_each_user_and_spares_admins(serve):
    bus = await serve(Count.route(count), Limits(RateLimiter(1).allows))
    assert [getattr(await bus.ask(Count()), "code", "ok") for _ in range(3)] == ["ok", "ok", "too_fast"]
    assert (
        await bus.ask(Count(), caller="bob") == await bus.ask(Count(), door="admin") == count(None, Count())
    )


@pytest.mark.parametrize(
    ("limits", "running", "answered"),
    [(Limits(at_once=1, per_caller=2), [1], [1, 2, 5]), (Limits(at_once=2, in_all=3), [1, 2], [1, 2, 3])],
)
async def test_requests_wait_in_order_and_a_flood_is_dropped(serve, limits, running, answered):
    started, gate = [], asyncio.Event()

    async def slow(_, request):
        started.append(request.start)
        await gate.wait()
        return Numbers(())

    bus = await serve(Count.route(slow), limits)
    for number, caller in enumerate(["alice"] * 4 + ["bob"], 1):
        bus.send(Count(number), caller)
    await settle()
    assert started == running
    gate.set()
    await settle()
    assert started == list(bus.replies) == answered
    assert await bus.ask(Count()) == Numbers(())


@pytest.mark.parametrize("commit", [True, False])
async def test_only_a_commit_route_holds_its_reply_until_the_state_is_stored(serve, commit):
    stored, handled = asyncio.Event(), []
    route = Count.route(lambda _, request: handled.append(request) or Numbers(()), commit=commit)
    bus = await serve(route, committed=stored.wait)
    bus.send(Count())
    await settle()
    assert (handled, bool(bus.replies)) == ([Count()], not commit)
    stored.set()
    await settle()
    assert bus.replies == {1: encode(Numbers(()))}


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"{}", b'{"type": 1}', b'{"type": "count", "start": "x"}', b"[" * 10**5],
)
async def test_a_bad_body_is_refused_and_the_next_request_is_served(serve, body):
    bus = await serve(Count.route(count))
    refusal = await bus.ask(body)
    assert (refusal.code, refusal.error.startswith("the request is not valid")) == ("bad_request", True)
    assert (await bus.ask(Count())).numbers == (0, 1)


@pytest.mark.parametrize("body", [b'{"type": "sing"}', b'{"type": "count", "v": 2, "start": "reshaped"}'])
async def test_an_unknown_or_newer_request_says_to_upgrade_the_server(serve, body):
    refusal = await (await serve(Count.route(count))).ask(body)
    assert refusal.code == "bad_request"
    assert f"runs Sublet {sublet.__version__}" in refusal.error
    assert refusal.error.endswith("upgrade the counter")


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b'{"type": "numbers", "numbers": ["one"]}', SubletError),
        (b'{"type": "numbers", "numbers": [], "v": 2}', SubletError),
        (b'{"type": "letters"}', SubletError),
        (b'{"type": "failure", "code": "new", "error": ""}', SubletError),
        (b'{"type": "numb', Unreachable),
    ],
)
def test_a_reply_that_cannot_be_read_says_to_upgrade_the_client(data, kind):
    with pytest.raises(SubletError, match="upgrade this client") as raised:
        unwrap(Count().read_reply(data))
    assert raised.type is kind


async def test_a_job_in_an_unknown_state_says_to_upgrade_in_a_reply_and_in_a_live_message():
    job = Job(id="1", user="alice", state="queued", submitted_at=0, traceparent=TRACE, command=("true",))
    newer = replace(job, state="hibernating")
    replies = iter([job, newer])

    class Connection:
        async def ask(self, request):
            return unwrap(request.read_reply(encode(scheduler_api.Jobs((next(replies),)))))

        @asynccontextmanager
        async def listening(self, hear, *_):
            hear(Incoming("out.job.1", encode(newer), {}, ""))
            yield SimpleNamespace(closed=asyncio.Event())

    updates = Watch(Connection(), "1", output=False).to_the_end()
    assert await anext(updates) == job
    with pytest.raises(SubletError, match="newer Sublet; upgrade this client"):
        await anext(updates)


def test_a_reply_may_have_new_fields():
    assert Count().read_reply(b'{"type": "numbers", "numbers": [1], "new": 1}') == Numbers((1,))


def raising(error):
    def handler(_, request):
        if request.start:
            raise error
        return Numbers(())

    return handler


@pytest.mark.parametrize(
    ("error", "options", "code"),
    [
        (JobNotFound("no such job"), {}, "not_found"),
        (Unreachable("no broker"), {}, "unavailable"),
        (ZeroDivisionError("a bug"), {"survives_errors": True}, "unavailable"),
    ],
)
async def test_an_error_that_changes_nothing_is_answered_and_serving_goes_on(serve, error, options, code):
    bus = await serve(Count.route(raising(error)), **options)
    failure = await bus.ask(Count(1))
    assert (failure.code, str(error) in failure.error, await bus.ask(Count())) == (code, True, Numbers(()))


async def test_after_a_bug_nothing_more_is_handled_or_committed_and_the_service_is_ended(serve):
    reported, commits, bug = [], MagicMock(), ZeroDivisionError()
    asyncio.get_running_loop().set_exception_handler(lambda _, details: reported.append(details["exception"]))
    bus = await serve(Count.route(raising(bug), commit=True), committed=commits)
    bus.send(Count(1))
    bus.send(Count(0))
    with pytest.raises(RuntimeError, match="the counter failed"):
        await bus.serving
    assert [json.loads(it)["code"] for it in bus.replies.values()] == ["unavailable"] * 2
    assert (reported, commits.called) == ([bug], False)


async def test_a_reply_that_the_broker_refuses_becomes_a_failure(serve):
    bus = await serve(Count.route(lambda *_: Numbers((1,) * 1000)))
    assert await bus.ask(Count()) == Failure("bad_request", "the answer cannot be sent: too long")


async def test_bytes_may_follow_a_request_and_its_reply(serve):
    bus = await serve(Count.route(lambda it, _: (Numbers(()), it.attachment[::-1])), attachments=True)
    assert await bus.raw(encode(Count()) + b"\n\xff\na") == encode(Numbers(())) + b"\na\n\xff"


async def test_the_end_of_serving_cancels_requests_in_progress(serve):
    waiting = asyncio.Future()
    bus = await serve(Count.route(lambda *_: waiting))
    bus.send(Count())
    await settle()
    bus.serving.cancel()
    await settle()
    assert (waiting.cancelled(), bus.replies) == (True, {})


async def test_a_socket_is_answered_in_order_and_refuses_with_denied():
    async def slow_at_first(_, request):
        await asyncio.sleep(0.01 if request.start == 0 else 0)
        return Numbers((request.start,))

    ours, theirs = socket.socketpair()
    Router("the node", [Count.route(slow_at_first, admin=True)], refusal=as_denied).serve_connection(theirs)
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    writer.write(b"".join(it + b"\n" for it in (encode(Count(0)), b"{}", encode(Count(1)))))
    lines = [(await reader.readline()).strip() for _ in range(3)]
    writer.close()
    await settle()
    denied = Denied("the request is not valid: Object missing required field `type`")
    assert lines == [encode(it) for it in (Numbers((0,)), denied, Numbers((1,)))]
    assert Count().read_reply(lines[1]) == Failure("bad_request", denied.error)


async def test_the_pager_asks_until_the_last_page(serve):
    bus = await serve(Count.route(count))
    assert [page.numbers for page in await all_pages(bus.ask, Count())] == [(0, 1), (2, 3), (4, 5)]


def test_a_list_of_jobs_goes_on_from_its_last_job_and_stops_at_its_limit():
    page = scheduler_api.Jobs((MagicMock(order=(9, 4)), MagicMock(order=(7, 3))), more=True)
    assert scheduler_api.ListJobs(limit=5).next_page(page) == scheduler_api.ListJobs(before=7, limit=3)
    assert scheduler_api.ListJobs(array_id="7").next_page(page).before == 3
    assert scheduler_api.ListJobs(limit=2).next_page(page) is None
    assert scheduler_api.ListJobs().next_page(replace(page, more=False)) is None


def test_a_page_is_cut_at_its_size_but_is_never_empty():
    half, whole = "x" * (PAGE_BYTES // 2 - 2), "x" * PAGE_BYTES
    assert fill_page([half] * 2) == ((half, half), False)
    assert fill_page([half] * 3) == ((half, half), True)
    assert fill_page([whole, half]) == ((whole,), True)


@pytest.mark.parametrize(
    ("contract", "server", "for_admins"),
    [
        (scheduler_api, scheduler_routes.Routes, {"drain_gpus", "forget_node", "ask_sensor"}),
        (policies, policy_routes.Routes, {"apply_policies", "pardon"}),
        (checkpoints, CheckpointStore, set()),
        (control_api, ControlSocket, set()),
        (health_api, sensor_routes.Routes, set()),
    ],
)
def test_every_request_has_a_route(contract, server, for_admins, monkeypatch):
    monkeypatch.setattr(inspect.getmodule(server), "FolderListener", MagicMock(), raising=False)
    routes = server(*(MagicMock() for _ in inspect.signature(server).parameters)).router.routes
    assert {it.kind for it in routes.values()} == set(requests_in(contract))
    assert {tag for tag, it in routes.items() if it.admin} == for_admins


@pytest.mark.parametrize("version", ["0.7.1", None])
def test_a_nodes_services_show_the_version_that_it_reports(version):
    state = State(1, SchedulerRules(60, 100, 100), at(0))
    state.lease_event("n1", replace(status(), version=version), at(0))
    shown = Queries(state, "alice", False, at(0)).node_services()
    assert [(it.name, it.version) for it in shown] == [("sensor", version), ("executor", version)]


def test_the_blocking_client_has_every_method_of_the_asyncio_one():
    assert {it for it in dir(sublet.AsyncClient) if not it.startswith("_")} <= set(dir(sublet.Client))
