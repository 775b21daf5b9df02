"""Promises 4 and 7: one sender's `Nats-Msg-Id` never displaces another's message."""

import asyncio
import json

import pytest

import sublet
from tests.support.cluster import until


@pytest.mark.parametrize("brokers", [1, 3])
async def test_two_users_who_send_the_same_id_at_once_each_get_their_own_job(fleet, brokers):
    site = fleet(brokers=brokers)
    for name in site.brokers:
        site.start_broker(name)
    site.start_scheduler()
    until(lambda: site.client().jobs() == [])
    site.stop("s1")
    buses = {user: await site.bus(user) for user in ("alice", "bob")}

    async def send(user, message_id):
        body = json.dumps({"command": ["echo", user]}).encode()
        return str(await buses[user].store("job.submit", body, message_id=message_id, timeout=20))

    sent = [(user, f"nightly-{number}") for number in range(10) for user in buses]
    ids = await asyncio.gather(*(send(*it) for it in sent))
    assert await asyncio.gather(*(send(*it) for it in sent)) == ids, "a retry is still the same job"
    for bus in buses.values():
        await bus.close()
    site.start_scheduler()
    jobs = {job.id: (job.user, job.command[1]) for job in until(site.client().jobs)}
    assert (len(jobs), [jobs[it] for it in ids]) == (20, [(user, user) for user, _ in sent])


async def test_a_repeat_that_overtakes_its_first_copy_is_never_acknowledged_as_job_0(fleet):
    site = fleet(brokers=3)
    for name in site.brokers:
        site.start_broker(name)
    site.start_scheduler()
    until(lambda: site.client().jobs() == [])
    bus = await site.bus("alice")
    sends = (
        bus.request("job.submit", b'{"command": ["true"]}', 20, {"Nats-Msg-Id": "once"}) for _ in range(20)
    )
    answers = [json.loads(it) for it in await asyncio.gather(*sends)]
    sends = (
        bus.store("job.direct", b'{"command": ["true"]}', message_id="twice", timeout=20) for _ in range(20)
    )
    stored = await asyncio.gather(*sends, return_exceptions=True)
    await bus.close()
    assert {it for it in stored if not isinstance(it, sublet.Unreachable)} == {2}
    assert {it["seq"] for it in answers if "error" not in it} == {1}


async def test_a_training_event_reaches_its_node_though_its_id_was_used_for_another(fleet):
    site = fleet().up(gpus=1)
    job_id = site.client("alice").submit(["sleep", "99"], cwd="/")
    until(lambda: site.client().job(job_id).state == "running")
    owner = await site.bus("admin")
    for node in ("n2", "n1"):
        await owner.store(f"training.resumed.{node}", b"{}", message_id="step-1")
    await owner.close()
    assert until(lambda: site.client().job(job_id).attempts[0].status == "preempted")
