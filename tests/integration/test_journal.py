"""The journal, on a real broker."""

import asyncio

import pytest
from msgspec.structs import replace

from sublet.auth.credentials import from_url
from sublet.bus.connection import Bus, Fenced
from sublet.bus.streams import JOURNAL, Streams
from sublet.contracts.journal import Hardware, NodeRecord
from sublet.contracts.placement import Learned
from sublet_scheduler import election
from sublet_scheduler.journal import Journal
from tests.support.samples import admitted, body


@pytest.fixture
async def hub(up):
    cluster = up()
    cluster.keep_down("scheduler")
    bus = await Bus.connect(from_url(cluster.url_of("hub")), "test")
    yield bus
    await bus.close()


async def take_over(hub):
    journal = Journal(hub, Streams(hub), "test")
    replayed = await journal.prepare(0)
    await journal.mark()
    return journal, replayed


def made(count, **fields):
    return {str(n): admitted(str(n), body(**fields)) for n in range(1, count + 1)}


async def test_a_connection_that_breaks_with_data_unsent_leaves_no_task_behind(hub):
    await hub.subscribe("anything", print)
    listeners = {task for task in asyncio.all_tasks() if "_wait_for_msgs" in repr(task)}
    hub.nats._transport._io_writer.transport.abort()
    await hub.publish("anything", b"unsent")
    await hub.close()
    assert listeners == (await asyncio.wait(listeners, timeout=5))[0]


async def test_a_writer_that_was_replaced_cannot_write(hub):
    deposed, before = await take_over(hub)
    _, after = await take_over(hub)
    assert after.epoch > before.epoch
    with pytest.raises(Fenced):
        await deposed.write(list(made(1).values()), {})


async def test_a_standby_that_has_read_ahead_gives_way_to_a_leader_that_was_only_slow(hub, monkeypatch):
    monkeypatch.setattr(election, "HEARTBEAT_SECONDS", 0)
    monkeypatch.setattr(election, "TERM_SECONDS", 0)
    leader, _ = await take_over(hub)
    standby, streams = election.Standby("standby"), Streams(hub)
    await standby.wait_for_doubt(streams)
    await (ready := Journal(hub, streams, "standby")).prepare(0)
    await leader.mark()
    assert not await standby.wait_for_turn(streams)
    with pytest.raises(Fenced):
        await ready.mark()
    await standby.wait_for_doubt(streams)
    assert await standby.wait_for_turn(streams)


async def test_a_batch_larger_than_a_message_is_stored_whole(hub):
    journal, _ = await take_over(hub)
    large = made(30, command=["x" * 120_000])
    await journal.write(list(large.values()), {})
    assert (await take_over(hub))[1].jobs == large


@pytest.mark.parametrize("interrupted", [False, True])
async def test_a_snapshot_bounds_the_replay_and_may_be_interrupted(hub, interrupted):
    journal, _ = await take_over(hub)
    live, hardware = made(1200), {"n1": NodeRecord((Hardware("H100", 80),))}
    await journal.write([], hardware, 1200)
    while not (step := journal.snapshot_step(live)):
        live = {key: replace(job, retries_used=job.retries_used + 1) for key, job in live.items()}
        await journal.write(list(live.values()), {})
    while step:
        await journal.write(step, {})
        await journal.finish_snapshot(hardware)
        step = not interrupted and journal.snapshot_step(live)
    _, replayed = await take_over(hub)
    assert (replayed.jobs, replayed.nodes["n1"], replayed.last_submission) == (live, hardware["n1"], 1200)
    assert ((await hub.nats.jetstream().stream_info(JOURNAL)).state.messages < 10) != interrupted


async def test_what_was_learned_and_an_arrays_lines_are_written_once_and_outlive_a_snapshot(hub):
    journal, _ = await take_over(hub)
    live, learned = made(1200) | made(1, each_line=["a", "b"]), Learned((1.0,), (2.0,))
    journal.learn(learned)
    while not (step := journal.snapshot_step(live)):
        await journal.write(list(live.values()), {})
    assert (await Journal(hub, Streams(hub), "reader").replay()).jobs == live
    while step:
        await journal.write(step, {})
        await journal.finish_snapshot({})
        step = journal.snapshot_step(live)
    _, replayed = await take_over(hub)
    assert (replayed.jobs, replayed.learned) == (live, learned)


async def test_a_batch_that_was_cut_short_does_not_count(hub):
    journal, _ = await take_over(hub)
    await journal._append(tuple(made(2).values()), {}, more=True)
    await take_over(hub)
    assert (await take_over(hub))[1].jobs == {}
