"""Promise 4 when the broker's files are damaged or its disk fills. CI runs some of this on a current nats-server too."""

import asyncio
import json
import os
import resource
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from msgspec.structs import replace

import sublet
from sublet.auth.credentials import from_url
from sublet.bus.connection import Bus, Full, Refused
from sublet.bus.object_store import ObjectStore
from sublet.bus.reconnect import connected
from sublet.bus.streams import JOURNAL, JOURNAL_SUBJECT, Streams
from sublet_admin.fleet_folder import FleetFolder
from tests.support.cluster import alive, until
from tests.support.store import (
    RECORD,
    accept_loss,
    blocks,
    cut,
    refusal,
    remove,
    run_a_new_job,
    runs,
    said,
    states,
    stream,
)

POLICY = {
    "name": "cpu",
    "hosts": "n.*",
    "above": {"cpu_cores": 1},
    "window": "1m",
    "penalty": {"duration": "1h", "tiers": [{"cpu_cores": 1}]},
}


@pytest.fixture
def used(up):
    """A cluster of one GPU that has run jobs 1 and 2."""

    def start(**options):
        cluster = up(gpus=1, window="0", stop_grace=0.2, **options)
        cluster.store = cluster.state / "broker"
        assert [cluster.client.run(RECORD, cwd=cluster.folder).id for _ in range(2)] == ["1", "2"]
        return cluster

    return start


def test_damage_that_loses_nothing_acknowledged_is_mended_and_no_id_is_used_again(used):
    cluster = used()
    cluster.stop()
    (stream(cluster.store, "SUBMISSIONS") / "msgs/index.db").unlink()
    cut(blocks(cluster.store, "SUBMISSIONS")[-1])
    cluster.start()
    assert run_a_new_job(cluster) == "3"

    cluster.stop()
    cut(blocks(cluster.store, "JOURNAL")[-1])
    cluster.start()
    assert run_a_new_job(cluster) == "4"

    cluster.stop()
    remove(stream(cluster.store, "SUBMISSIONS"))
    cut(stream(cluster.store, "JOURNAL") / "meta.inf")
    (stream(cluster.store, "LOGS") / "meta.sum").unlink()
    (cluster.state / "stored.json").write_text("")
    cluster.start()
    assert run_a_new_job(cluster) == "5"
    assert list(states(cluster.client).values()) == ["succeeded"] * 2 + ["failed"] * 3
    assert (runs(cluster), cluster.output("1").splitlines()[0]) == (["1", "2"], "job 1")


def test_a_lost_submission_that_no_scheduler_had_read_is_named_and_the_others_run(used):
    cluster = used()
    cluster.keep_down("scheduler")
    assert [cluster.client.submit(RECORD, cwd=cluster.folder, check=False) for _ in range(2)] == ["3", "4"]
    cluster.stop()
    cut(block := blocks(cluster.store, "SUBMISSIONS")[-1])
    for _ in range(2):
        assert f"{block} is damaged: acknowledged jobs are lost (ids 4)" in refusal(cluster)
    accept_loss(cluster)
    assert (run_a_new_job(cluster), runs(cluster)) == ("5", ["1", "2", "3"])
    assert list(states(cluster.client)) == ["1", "2", "3", "5"]


def test_jobs_whose_outcomes_the_journal_has_lost_are_named_and_do_not_run_again_by_themselves(used):
    cluster = used()
    (block,) = blocks(cluster.store, "JOURNAL")
    size = block.stat().st_size
    cluster.client.run(RECORD, cwd=cluster.folder)
    cluster.stop()
    os.truncate(block, size)
    message = refusal(cluster)
    assert f"{block} is damaged" in message
    assert "may have run, which going on cancels (see sublet retry): 3\n" in message
    accept_loss(cluster)
    assert states(cluster.client) == {"1": "succeeded", "2": "succeeded", "3": "cancelled"}
    assert "may have run" in cluster.client.job("3").reason
    cluster.client.wait(cluster.client.retry("3"))
    assert runs(cluster) == ["1", "2", "3", "4"]


def test_a_submission_cut_short_by_a_crash_stops_nothing_and_its_id_is_not_used(used):
    cluster = used()
    pids = [it.pid for it in cluster.client.status().services if it.pid]
    cluster.process.kill()
    until(lambda: not any(map(alive, pids)))
    (cluster.state / "connect.json").unlink()
    with open(blocks(cluster.store, "SUBMISSIONS")[-1], "ab") as block:
        block.write((200).to_bytes(4, "little") + b"half")
    assert run_a_new_job(cluster.start()) == "4"
    assert "if you were given job id 3" in said(cluster)


def test_a_store_that_is_gone_is_not_taken_for_a_new_one(used):
    cluster = used()
    cluster.stop()
    remove(cluster.store)
    assert "jobs of which no record is left: 1-2\n" in refusal(cluster)
    accept_loss(cluster)
    assert run_a_new_job(cluster) == "3"


def test_a_journal_that_has_lost_its_oldest_block_is_refused_and_the_rest_is_saved(used):
    cluster = used()
    while len(blocks(cluster.store, "JOURNAL")) < 2:
        cluster.client.cancel(cluster.client.submit(["true", "x" * 120_000]))
    last = cluster.client.run(RECORD, cwd=cluster.folder).id
    cluster.stop()
    (block := blocks(cluster.store, "JOURNAL")[0]).unlink()
    message = refusal(cluster)
    assert (f"{block} is damaged" in message, "no record is left: 1-" in message) == (True, True)
    accept_loss(cluster)
    assert (states(cluster.client)[last], int(run_a_new_job(cluster))) == ("succeeded", int(last) + 1)


def test_lost_output_checkpoints_and_events_are_named_and_owners_are_still_heard(used):
    cluster = used()
    script = 'cd "$SUBLET_CHECKPOINT_DIR"; echo 1 > draft; mv draft state; sleep 99'
    job_id = cluster.client.submit(["sh", "-c", script])
    cluster.until_job(job_id, lambda job: job.snapshot)
    cluster.client.training_resumed(cluster.node)
    cluster.until_ended(job_id)
    cluster.stop()
    lost = [blocks(cluster.store, name)[0] for name in ("LOGS", "FILES", "GPU_EVENTS", "TRAINING")]
    for block in lost:
        block.unlink()
    cluster.start()
    assert [block for block in lost if f"{block} is damaged" not in said(cluster)] == []
    assert "some output is missing" in cluster.output("1")
    until(lambda: "starts without a snapshot" in cluster.output(job_id))
    attempt = cluster.until_job(job_id, lambda job: job.state == "running").attempts[-1]
    cluster.client.training_resumed(cluster.node)
    assert cluster.until_ended(job_id, attempt.number).status == "preempted"


def test_files_damaged_under_a_running_broker_are_written_again_from_memory(used):
    cluster = used(env={"SUBLET_POLICY_ENABLED": "true"})
    (cluster.folder / "policy.json").write_text(json.dumps({"policy": [POLICY]}))
    until(lambda: cluster.client.apply_policies(cluster.folder / "policy.json"))
    guest, (pid,) = cluster.start_guest("plain")
    config = (cluster.store / "nats.conf").read_bytes()
    for count, damage in enumerate(
        [lambda: cut(blocks(cluster.store, "JOURNAL")[-1]), lambda: remove(cluster.store)], 1
    ):
        cluster.client.submit(RECORD, cwd=cluster.folder)
        damage()
        # The server acknowledges this one, though the file that it writes to is no longer whole.
        until(lambda: cluster.client.submit(RECORD, cwd=cluster.folder))
        until(lambda count=count: (it := cluster.service("nats")).restarts == count and it.running)
        assert list(states(cluster.client).values())[2:] == ["running"] + ["queued"] * 2 * count
    assert (alive(pid), (cluster.store / "nats.conf").read_bytes()) == (True, config)
    assert "JOURNAL/msgs/1.blk is damaged" in said(cluster)
    until(cluster.client.policies)
    cluster.client.cancel(guest.id)
    cluster.client.wait("7")

    cluster.stop()
    cluster.start()
    assert runs(cluster) == ["1", "2", "4", "5", "6", "7"]
    assert [it.policy.name for it in until(cluster.client.policies).policies] == ["cpu"]
    assert (len(states(cluster.client)), run_a_new_job(cluster)) == (7, "8")


async def test_a_submission_made_before_any_scheduler_has_seen_the_damage_gets_a_new_id(fleet):
    site = fleet().up(gpus=1)
    assert [site.run("alice", "echo old")[0].id for _ in range(2)] == ["1", "2"]
    site.stop("s1", "b1")
    remove(stream(next(site.folder.glob("fleet/brokers/*/store")), "SUBMISSIONS"))
    site.start_broker("b1")
    job_id = until(lambda: site.client("bob").submit(["echo", "new"], cwd="/", check=False))
    site.start_scheduler()
    assert (job_id, until(lambda: site.client().wait(job_id)).user) == ("3", "bob")


def test_a_fleets_roster_and_jobs_outlive_the_loss_of_either_copy(fleet):
    site = fleet()
    site.start_broker("b1", "--store", store := site.folder / "store")
    site.start_scheduler()
    first = until(lambda: site.client("alice").submit(["true"]))
    bob = site.file_of("bob").rename(site.folder / "bob.json")
    assert site.sublet("user", "remove", "bob").returncode == 0

    def restart_without(*files):
        site.stop("b1")
        for path in files:
            remove(path)
        site.start_broker("b1", "--store", store)
        listed = until(
            lambda: (done := site.sublet("user", "list", "--json")).returncode == 0 and done.stdout
        )
        return [it["name"] for it in json.loads(listed)]

    assert restart_without(blocks(store, "ROSTER")[0]) == ["admin", "alice"]
    assert restart_without(store / "roster.json") == ["admin", "alice"]
    with sublet.Client(credentials=bob) as client, pytest.raises(sublet.SubletError, match="refused"):
        client.jobs()
    until((store / "roster.json").exists)

    # This store holds its own marks, so only the scheduler can know that it is not new.
    until(lambda: site.client().jobs())
    restart_without(store)
    assert int(until(lambda: site.client("alice").submit(["true"]))) == int(first) + 1
    assert list(states(site.client("alice"))) == ["1", "2"]


async def test_only_a_lack_of_room_makes_a_failed_write_final(up):
    """A node gives up on a checkpoint when the broker is `Full`, and tries again when it is `Unreachable`."""
    cluster = up(gpus=1)
    async with connected(from_url(cluster.url_of("hub")), "test") as bus:
        await Streams(bus).create_checkpoints(most_bytes=1000)
        await ObjectStore(bus).append("large", bytes(600))
        with pytest.raises(Full):
            await ObjectStore(bus).append("large", bytes(600))
        broker = cluster.service("nats").pid
        resource.prlimit(broker, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        with pytest.raises(sublet.Unreachable, match="cannot store anything just now"):
            await ObjectStore(bus).append("small", b"1")


def test_one_damaged_broker_of_three_stays_out_until_it_may_copy_from_the_others(fleet):
    site = fleet(brokers=3)
    for name in site.brokers:
        site.start_broker(name, "--store", f"{name}-store")
    site.start_scheduler()
    first = until(lambda: site.client("alice").submit(["true"], check=False))
    store = site.folder / "b1-store"
    until(lambda: any(block.stat().st_size for block in blocks(store, "SUBMISSIONS")))
    site.stop("b1")
    cut(block := blocks(store, "SUBMISSIONS")[-1])
    site.start_broker("b1", "--store", store)
    assert (site.roles["b1"].wait(40), f"{block} is damaged" in (site.folder / "b1.log").read_text()) == (
        1,
        True,
    )
    site.stop("b2")
    site.start_broker("b1", "--store", store, "--accept-loss")
    assert (site.roles["b1"].wait(40), block.exists()) == (1, True)
    assert "the other two brokers do not both have everything" in (site.folder / "b1.log").read_text()
    site.start_broker("b2", "--store", "b2-store")
    until(lambda: states(site.client()))
    site.start_broker("b1", "--store", store, "--accept-loss")
    until(lambda: list(store.glob("jetstream.damaged-*")))
    until(lambda: any(b"true" in it.read_bytes() for it in blocks(store, "SUBMISSIONS")))
    assert first in states(site.client())


def test_three_brokers_whose_disks_fill_together_forget_nothing(disk, fleet):
    site = fleet(brokers=3)
    for name in site.brokers:
        site.start_broker(name, "--store", disk.path / name)
    site.start_scheduler()
    client = site.client("alice")
    first = until(lambda: client.submit(["true"], check=False))
    until(lambda: client.job(first))
    until(lambda: len(list(disk.path.glob("*/jetstream/system/meta-links/msgs/*.blk"))) == 3)
    disk.fill()

    def said(text):
        return [(site.folder / f"{name}.log").read_text().count(text) for name in site.brokers]

    async def write_too_much():
        async with connected(FleetFolder(site.folder / "fleet").hub, "test") as bus:
            with suppress(sublet.SubletError):
                await bus.store("gpu.idle.n1", bytes(20_000), timeout=1)

    until(lambda: asyncio.run(write_too_much()) or sum(map(bool, said("will be DISABLED"))) >= 2)
    site.stop("s1")
    disk.make_room()
    site.start_scheduler()
    second = until(lambda: client.submit(["true"], check=False))
    assert until(lambda: second in (found := states(client)) and found, seconds=90).keys() == {first, second}
    assert said("cluster bootstrapping") == [1, 1, 1]


async def test_a_broker_of_three_that_skips_a_message_is_kept_out(fleet):
    site = fleet(brokers=3)
    for name in site.brokers:
        site.start_broker(name, "--store", f"{name}-store")
    hub = FleetFolder(site.folder / "fleet").hub
    elsewhere = replace(hub, urls=hub.urls[1:])

    def eventually(act):
        async def once():
            with suppress(Refused):  # while the brokers find each other
                async with connected(elsewhere, "test") as bus:
                    await act(bus)
                return True
            return False

        return asyncio.to_thread(until, lambda: asyncio.run(once()), seconds=90)

    def write(number):
        return eventually(lambda bus: bus.store(JOURNAL_SUBJECT, b"a change %d" % number))

    def has_stored(number):
        return any(b"a change %d" % number in block.read_bytes() for block in blocks(store, "JOURNAL"))

    def is_kept_out():
        return "streams/JOURNAL is damaged" in (site.folder / "b1.log").read_text()

    def open_files():
        folder = Path(f"/proc/{site.pid('b1', 'nats')}/fd")
        return " ".join(os.path.realpath(it) for it in folder.glob("*"))

    async def open_the_raft_log(bus):
        await Streams(bus).drop_subject(JOURNAL, "no.such.subject")
        logs = store.glob("jetstream/system/_js_/S-R3F-*/msgs/*.blk")
        (raft_log,) = [it.parent for it in logs if b"a change" in it.read_bytes()]
        if str(raft_log) not in open_files():
            raise sublet.Unreachable("not yet")

    store = site.folder / "b1-store"
    await eventually(lambda bus: Streams(bus).ensure(JOURNAL))
    await write(0)
    # If an election comes first, the server fails on its vote, skips nothing, and is restarted. So this tries again.
    for number in range(6):
        until(lambda it=number: has_stored(it))
        # After a restart, the server has to open the journal's block to store the next message.
        os.kill(killed := until(lambda: site.pid("b1", "nats")), signal.SIGKILL)
        until(lambda it=killed: site.pid("b1", "nats") not in (None, it))
        await eventually(open_the_raft_log)
        resource.prlimit(starved := site.pid("b1", "nats"), resource.RLIMIT_NOFILE, (3, 3))
        await write(number + 1)
        until(lambda it=starved: is_kept_out() or site.pid("b1", "nats") not in (None, it))
        if is_kept_out():
            break
    assert (is_kept_out(), alive(starved), site.pid("b1", "nats")) == (True, False, None)
    site.stop("b1")
    site.start_broker("b1", "--store", store)
    assert site.roles["b1"].wait(40) == 1


async def test_a_full_disk_wedges_no_stream(disk, used):
    cluster = used(state=disk.path / "state")
    disk.fill()
    bus = await Bus.connect(from_url(cluster.connect["nats_url"]), "test")
    with pytest.raises(sublet.SubletError, match=r"no room|did not answer"):
        await bus.store("job.submit", json.dumps({"command": ["true", "x" * 50_000]}).encode(), timeout=1)
    await bus.close()
    disk.make_room()
    job_id = until(lambda: cluster.client.submit(RECORD, cwd=cluster.folder))
    until(lambda: cluster.client.wait(job_id))
    assert (states(cluster.client), runs(cluster)) == (dict.fromkeys("123", "succeeded"), ["1", "2", "3"])


def test_jobs_submitted_after_a_restore_outlive_a_restart(used, up):
    old = used()
    assert old.sublet("backup", old.folder / "saved.gz").returncode == 0
    old.stop()
    new = up(gpus=1, window="0")
    assert new.sublet("restore", old.folder / "saved.gz").returncode == 0
    new.keep_down("scheduler")
    assert new.client.submit(RECORD, cwd=new.folder, check=False) == "3"
    new.stop()
    assert new.start().client.wait("3").state == "succeeded"
