"""What each credential can reach on the bus, with real accounts on a real broker."""

import asyncio
import json
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

import sublet
from sublet.bus.connection import Bus, Refused
from sublet.contracts import scheduler_api
from sublet.contracts.base import encode
from sublet.contracts.credentials import Credentials
from sublet.contracts.jobs import LogChunk
from tests.support.cluster import until
from tests.support.fleet import module_fleet

pytestmark = pytest.mark.xdist_group("isolation")


@pytest.fixture(scope="module")
def running_fleet(nats_server):
    """Node n1 runs. Node n2 has only its credentials, for tests to log in with."""
    with module_fleet(nats_server, nodes=("n1", "n2")) as site:
        yield site.up()


@pytest.fixture
def site(running_fleet):
    yield running_fleet
    running_fleet.end_jobs()


async def overheard(site, act):
    """The subjects on which the hub sees anything marked FORGED while `act` runs."""
    hub, seen, done = await site.bus("scheduler"), [], asyncio.Event()

    def hear(message):  # one subscription, so that the order holds
        if message.subject == "done":
            done.set()
        elif b"FORGED" in message.data + message.subject.encode():
            seen.append(message.subject)

    await hub.subscribe(">", hear)
    await hub.flush()
    await act()
    await hub.publish("done", b"")
    await done.wait()
    await hub.close()
    return seen


def test_a_user_sees_and_cancels_only_their_own_jobs_and_an_admin_all(site):
    secret, _ = site.run("alice", "echo private")
    running = site.client("alice").submit(["sleep", "99"], cwd="/")
    bob = site.client("bob")
    assert bob.jobs() == []
    for reach in (bob.job, bob.why, bob.cancel, bob.wait, lambda it: list(bob.logs(it))):
        with pytest.raises(sublet.JobNotFound):
            reach(running)
    assert (bob.cancel("all"), site.output(secret.id), site.client().cancel(running)) == (
        [],
        "private\n",
        [running],
    )


async def test_a_user_cannot_listen_in_nor_use_jetstream_nor_pass_for_an_admin(site):
    """Within one account, a consumer with a wildcard in its name let one user read another's logs."""
    bob, heard = await site.bus("bob"), []
    await bob.subscribe(">", lambda it: heard.append(it.data))
    await bob.flush()
    job, _ = site.run("alice", "echo private")
    consumer = json.dumps({"stream_name": "LOGS", "config": {"deliver_subject": "mine"}}).encode()
    requests = {
        "$JS.API.CONSUMER.CREATE.LOGS.*": consumer,
        "$JS.API.CONSUMER.CREATE.LOGS": consumer,
        "$JS.API.STREAM.MSG.GET.LOGS": b'{"seq": 1}',
        "$JS.API.CONSUMER.MSG.NEXT.TRAINING.*": b"",
        **dict.fromkeys(
            ["admin.bob.get_job", "api.alice.get_job", "api.get_job"], encode(scheduler_api.GetJob(job.id))
        ),
    }
    for subject, body in requests.items():
        with suppress(sublet.Unreachable):
            assert "error" in json.loads(await bob.request(subject, body, 0.5))
    await bob.close()
    assert any(b"there is no job" in data for data in heard)
    assert not any(b"private" in data or b"cHJpdmF0" in data for data in heard)


async def test_a_node_speaks_only_for_itself_even_through_reply_subjects(site):
    """Within one account, a node had the broker answer into another node's key and commands."""
    node = await site.bus("n2")
    others = [
        "$KV.fleet.n1.gpus",
        "lease.event.n1",
        "lease.command.n1",
        "log.n1.alice.1.1",
        "job.submit",
        "journal",
    ]

    async def forge():
        for subject in (*others, "training.resumed.n1", "roster", "job.submit.alice"):
            await node.publish(subject, b"FORGED")
        for reply in ("$KV.fleet.n1.FORGED", "lease.command.FORGED"):
            await node.nats.publish("$KV.fleet.n2.gpus", b"{}", reply=reply)
            await node.nats.publish("HUB.CONSUMER.INFO.TRAINING.n2", reply=reply)
        await node.store("log.n2.alice.1.1", b"FORGED, in its own name")
        await node.flush()

    seen = await overheard(site, forge)
    assert [subject for subject in seen if not subject.startswith("out.")] == ["log.n2.alice.1.1"]
    await node.close()


async def test_a_node_cannot_wipe_the_bucket_through_its_own_key(site):
    node, hub = await site.bus("n2"), await site.bus("scheduler")
    with pytest.raises(Refused, match="rollup"):
        await node.store("$KV.fleet.n2.gpus", b"{}", headers={"Nats-Rollup": "all"})
    assert (await (await hub.nats.jetstream().key_value("fleet")).get("n1.gpus")).value
    await node.close(), await hub.close()


async def test_a_node_cannot_write_in_the_log_of_a_job_that_runs_elsewhere(site):
    job_id = site.client("alice").submit(["sh", "-c", "echo real; exec sleep 99"], cwd="/")
    follower = site.client("alice").logs(job_id, follow=True)
    assert next(follower).data == b"real\n"
    node = await site.bus("n2")
    await node.store(f"log.n2.alice.{job_id}.1", encode(LogChunk(1, 1, "stdout", b"forged\n")))
    await node.close()
    site.client().cancel(job_id)
    assert ([chunk.stream for chunk in follower], site.output(job_id)) == (["sublet"], "real\n")


def test_an_owners_credential_only_gives_gpus_back(site):
    assert site.sublet("user", "add", "olga", "--role", "owner").returncode == 0
    job_id = site.client("alice").submit(["sleep", "99"], cwd="/", requeue=False)
    until(lambda: site.client().job(job_id).state == "running")
    for forbidden in (
        site.client("olga").jobs,
        lambda: site.client("olga").submit(["true"]),
        lambda: site.client("bob").training_resumed("n1"),
    ):
        with pytest.raises(sublet.Unreachable):
            forbidden()
    assert [(job.id, job.state) for job in site.client().jobs(limit=1)] == [(job_id, "running")]
    site.client("olga").training_resumed("n1")
    assert site.client().wait(job_id).attempts[0].owner_signal == "training"


async def test_a_login_that_a_reloading_broker_hangs_up_on_is_tried_again():
    async def broker(reader, writer):
        logins.append(writer)
        writer.write(b'INFO {"max_payload": 1048576, "headers": true}\r\n')
        await reader.readuntil(b"PING\r\n")
        if len(logins) > 1:
            writer.write(b"PONG\r\n")
            await reader.read()
        writer.close()

    logins = []
    async with await asyncio.start_server(broker, "127.0.0.1", 0) as server:
        url = f"nats://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        await (await Bus.connect(Credentials(urls=(url,)), "test", seconds=30)).close()
    assert len(logins) == 2


def test_the_broker_speaks_only_tls_and_a_client_trusts_only_its_own_fleet(site, fleet):
    other = fleet()
    (url,) = json.loads(site.file_of("alice").read_text())["urls"]
    with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as sock, sock.makefile("rb") as lines:
        info = json.loads(lines.readline()[5:])
    assert (info["tls_required"], info["auth_required"]) == (True, True)
    with (
        sublet.Client(url, credentials=other.file_of("alice")) as client,
        pytest.raises(Refused, match="cannot trust"),
    ):
        client.jobs()


async def test_one_users_queue_and_requests_are_limited_and_anothers_are_not_affected(fleet):
    site = fleet().up(scheduler={"scheduler_jobs_per_user": 3, "scheduler_requests_per_second": 5})
    for _ in range(3):
        site.client("alice").submit(["sleep", "99"], cwd="/")
    with pytest.raises(sublet.JobRejected, match="you have 3 unfinished jobs"):
        site.client("alice").submit(["true"])
    alice = await site.bus("alice")
    replies = await asyncio.gather(
        *(alice.request("api.list_gpus", encode(scheduler_api.ListGpus()), 10) for _ in range(100))
    )
    await alice.close()
    assert sum(b"too_fast" in reply for reply in replies) > 50
    assert site.client("bob").job(site.client("bob").submit(["true"])).state == "queued"
    assert len(site.client("alice").jobs()) == 4  # the client slows down by itself
