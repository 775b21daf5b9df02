"""The journal, the policy records and their election, on a real broker."""

import asyncio

import pytest
from msgspec.structs import replace

from sublet.auth.credentials import from_url
from sublet.bus.connection import Bus, Fenced
from sublet.bus.leader import Leader
from sublet.bus.streams import JOURNAL, JOURNAL_SUBJECT, POLICY, Streams
from sublet.contracts.base import encode
from sublet.contracts.journal import Batch, Hardware, NodeRecord
from sublet.contracts.placement import Learned
from sublet.contracts.policies import PolicySet, Tally
from sublet.contracts.stored import NewerRecord
from sublet_policy.records import RecordStore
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
    await journal.write_heartbeat()
    return journal, replayed


def made(count, **fields):
    return {str(n): admitted(str(n), body(**fields)) for n in range(1, count + 1)}


async def test_a_connection_that_breaks_with_data_unsent_leaves_no_task_behind(hub):
    await hub.subscribe("anything", print)
    listeners = {task for task in asyncio.all_tasks() if "_wait_for_msgs" in repr(task)}
    hub.nats._transport._io_writer.transport.abort()
    await hub.publish("anything", b"unsent")
    await hub.close()
    assert listeners == (await asyncio.wait(listeners, timeout=90))[0]


async def test_a_writer_that_was_replaced_cannot_write(hub):
    deposed, before = await take_over(hub)
    _, after = await take_over(hub)
    assert after.epoch > before.epoch
    with pytest.raises(Fenced):
        await deposed.write(list(made(1).values()), {})


@pytest.mark.parametrize("kind", ["journal", "policy"])
async def test_a_standby_that_has_read_ahead_gives_way_to_a_leader_that_was_only_slow(hub, kind):
    async def read_as(name):
        if kind == "journal":
            await (stream := Journal(hub, Streams(hub), name)).prepare(0)
        else:
            await (stream := RecordStore(hub, name)).read()
        stream.heartbeat_seconds = stream.term_seconds = 0
        return stream

    await (leader := await read_as("leader")).write_heartbeat()
    standby, ready = Leader("standby", asyncio.Event()), await read_as("standby")
    await standby.wait_for_doubt(ready)
    await leader.write_heartbeat()
    assert not await standby.wait_for_turn(ready)
    with pytest.raises(Fenced):
        await ready.write_heartbeat()
    await standby.wait_for_doubt(ready)
    assert (standby.led_last, await standby.wait_for_turn(ready), standby.led_last) == (False, True, True)


async def test_a_standby_waits_while_the_leader_lives_and_not_once_it_has_stepped_down(hub):
    await Streams(hub).ensure(POLICY)
    await (leader := RecordStore(hub, "leader")).write_heartbeat()
    standby, store = Leader("standby", asyncio.Event()), RecordStore(hub, "standby")
    store.heartbeat_seconds, store.term_seconds = 0.01, 3600
    await standby.wait_for_doubt(store)
    waiting = asyncio.create_task(standby.wait_for_turn(store))
    assert (await asyncio.wait([waiting], timeout=0.1))[1] == {waiting}
    await leader.step_down()
    await waiting  # it ends, though the term has an hour left
    await standby.wait_for_doubt(store)
    assert await standby.wait_for_turn(store)


async def test_a_policy_leader_writes_again_what_the_stream_has_lost(hub):
    remembered, records = {}, [PolicySet(applied_by="ada"), Tally("budget", "bob", ((0, 1, 1),))]
    store = RecordStore(hub, "leader", remembered)
    await store.take_over(await store.read())
    for record in records:
        await store.write(record)
    await hub.nats.jetstream().delete_stream(POLICY)
    store = RecordStore(hub, "leader", remembered)
    assert await store.take_over(await store.read()) == records == await store.read()


async def test_a_standby_refuses_a_job_with_a_field_that_it_does_not_know_and_writes_nothing(hub):
    newer = encode(Batch(1, 1, "newer", jobs=tuple(made(1).values()))).replace(
        b'"user":', b'"warp":9,"user":'
    )
    sequence = await hub.store(JOURNAL_SUBJECT, newer)
    with pytest.raises(NewerRecord, match=rf"journal record {sequence} .*`\$.jobs\[0\].warp`"):
        await take_over(hub)
    assert await Streams(hub).last(JOURNAL, JOURNAL_SUBJECT) == (sequence, newer)


async def test_a_batch_larger_than_a_message_is_stored_whole(hub):
    journal, _ = await take_over(hub)
    large = made(30, command=["x" * 120_000])
    await journal.write(list(large.values()), {})
    assert (await take_over(hub))[1].jobs == large


@pytest.mark.parametrize("interrupted", [False, True])
async def test_a_compaction_bounds_the_replay_and_may_be_interrupted(hub, interrupted):
    journal, _ = await take_over(hub)
    live, hardware = made(1200), {"n1": NodeRecord((Hardware("H100", 80),))}
    await journal.write([], hardware, 1200)
    while not (step := journal.compaction_step(live)):
        live = {key: replace(job, retries_used=job.retries_used + 1) for key, job in live.items()}
        await journal.write(list(live.values()), {})
    while step:
        await journal.write(step, {})
        await journal.finish_compaction(hardware)
        step = not interrupted and journal.compaction_step(live)
    _, replayed = await take_over(hub)
    assert (replayed.jobs, replayed.nodes["n1"], replayed.last_submission) == (live, hardware["n1"], 1200)
    assert ((await hub.nats.jetstream().stream_info(JOURNAL)).state.messages < 10) != interrupted


async def test_what_was_learned_and_an_arrays_lines_are_written_once_and_outlive_a_compaction(hub):
    journal, _ = await take_over(hub)
    live, learned = made(1200) | made(1, each_line=["a", "b"]), Learned((1.0,), (2.0,))
    journal.learn(learned)
    while not (step := journal.compaction_step(live)):
        await journal.write(list(live.values()), {})
    assert (await Journal(hub, Streams(hub), "reader").replay()).jobs == live
    while step:
        await journal.write(step, {})
        await journal.finish_compaction({})
        step = journal.compaction_step(live)
    _, replayed = await take_over(hub)
    assert (replayed.jobs, replayed.learned) == (live, learned)


async def test_a_batch_that_was_cut_short_does_not_count(hub):
    journal, _ = await take_over(hub)
    await journal._append(tuple(made(2).values()), {}, more=True)
    await take_over(hub)
    assert (await take_over(hub))[1].jobs == {}
