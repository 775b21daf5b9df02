"""When `Client.watch` yields a job again."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from sublet.bus.connection import Incoming
from sublet.client import watch
from sublet.contracts import scheduler_api as api
from sublet.contracts.base import encode
from sublet.contracts.lease_usage import Caps, Usage
from sublet.contracts.leases import LeaseStarted
from tests.support.scheduler import VirtualScheduler


def started(scheduler):
    ((job_id, _),) = scheduler.placed()
    scheduler.hear(LeaseStarted(scheduler.lease(job_id), at=1))


def shown(scheduler):
    return scheduler.ask().job(api.GetJob("1")).jobs[0]


def using(job, size_bytes):
    usage = Usage(peak_host_memory_bytes=size_bytes, caps=Caps())
    return replace(job, attempts=(replace(job.attempts[0], usage=usage),))


async def watched(answers, published=()):
    answers = iter(answers)

    class Connection:
        async def ask(self, _):
            return api.Jobs((next(answers),))

        @asynccontextmanager
        async def listening(self, hear, *_):
            for job in published:
                hear(Incoming("out.job.1", encode(job), {}, ""))
            yield SimpleNamespace(closed=asyncio.Event())

    return [it async for it in watch.Watch(Connection(), "1", output=False).to_the_end()]


@pytest.fixture(autouse=True)
def _ask_again_at_once(monkeypatch):
    monkeypatch.setattr(watch, "_ASK_AGAIN_SECONDS", 0)


async def test_a_change_of_usage_alone_yields_nothing_and_any_other_brings_the_newest_usage():
    scheduler = VirtualScheduler()
    scheduler.submit()
    started(scheduler)
    running = shown(scheduler)
    stopping = using(replace(running, reason="stopping"), 3)
    answers = [running, using(running, 1), using(running, 2), stopping, using(stopping, 4), scheduler.end()]
    assert await watched(answers) == [running, stopping, answers[-1]]


@pytest.mark.parametrize("held", ["1", "1_2"])
async def test_a_running_arrays_reason_never_leaves_out_its_hold(held):
    scheduler = VirtualScheduler()
    scheduler.submit(array="1-2")
    started(scheduler)
    scheduler.ask().change(api.ChangeJobs("hold", (held,)))
    running, stored = shown(scheduler), scheduler.state.jobs["1"]
    answers = [running, running, replace(running, state="cancelled")]
    assert await watched(answers, [stored]) == answers[1:]
