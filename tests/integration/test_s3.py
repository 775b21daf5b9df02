"""A shell job's files on a real S3 server. trainers.py has real trainers on one."""

import hashlib

import pytest

from sublet.contracts.snapshots import PIECE_BYTES
from sublet.errors import Unreachable
from sublet.files import blobs
from sublet_storage.stores.s3 import BucketStore
from tests.support import s3
from tests.support.cluster import until

# Each time that the test makes the next file, this replaces out/state with 2 MB that begin with the next number.
COUNTER = """
step=$(head -n 1 out/state 2>/dev/null || echo 0); echo "began at $step"
while [ $step -lt 3 ]; do
    step=$((step + 1))
    until [ -e go/$step ]; do sleep 0.05; done
    yes $step | head -c 2000000 > out/state.tmp && mv out/state.tmp out/state
done"""


def state_at(step):
    return f"{step}\n".encode() * 1_000_000


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_files_on_s3_outlast_an_eviction_an_outage_and_wrong_keys(bucket, fleet, scratch):
    site = fleet(guest_user="nobody")
    work = scratch / "work"
    (work / "go").mkdir(parents=True)
    alice = site.up(scheduler=bucket.settings(), gpus=1, guests_readable=work).client("alice")
    job_id = alice.submit(["sh", "-c", COUNTER], cwd=work, keep=["out"])

    def get():
        return site.sublet("get", job_id, "--to", scratch / "got", "--overwrite", user="alice")

    def until_saved(step):
        until(
            lambda: (it := alice.job(job_id)).snapshot and it.snapshot.generation == step and not it.unsaved
        )
        assert get().returncode == 0
        assert (scratch / "got/out/state").read_bytes() == state_at(step)

    def restart_scheduler(**keys):
        site.stop("s1")
        site.start_scheduler(**bucket.settings(**keys))
        until(alice.status)

    (work / "go/1").touch()
    until_saved(1)
    with site.claim("n1"):
        until(lambda: alice.job(job_id).attempts[0].ended_at)
    until(lambda: "began at 1" in site.output(job_id), "the job to resume")
    s3.assert_nodes_used_signed_urls(site, bucket)

    bucket.stop()
    (work / "go/2").touch()
    problem = f"cannot use {s3.URL} (storage.url): its server does not answer"
    until(lambda: (alice.job(job_id).unsaved or "").endswith(problem), f"the job to say: {problem}", 90)
    bucket.start()
    until_saved(2)

    with site.claim("n1"):
        until(lambda: alice.job(job_id).attempts[1].ended_at)
        restart_scheduler(secret="not-the-secret")
    refused = get()
    assert refused.returncode != 0
    assert f"cannot use {s3.URL} (storage.url): its server refuses the keys" in refused.stderr
    restart_scheduler()

    (work / "go/3").touch()
    assert alice.wait(job_id, 90).state == "succeeded"
    assert site.output(job_id).splitlines() == ["began at 0", "began at 1", "began at 2"]
    assert get().returncode == 0
    assert (scratch / "got/out/state").read_bytes() == state_at(3)

    restart_scheduler()  # or the storage service keeps what was just read for another minute
    results = {f"{hashlib.sha256(state_at(3)).hexdigest()}-2000000", *alice.job(job_id).snapshot.manifests}
    until(lambda: bucket.sizes().keys() == results, "the earlier snapshots to be collected", 120)
    alice.discard(job_id)
    until(lambda: not bucket.sizes(), "the results to be collected", 120)


@pytest.mark.cluster
async def test_a_blob_that_is_cut_short_is_damaged_but_a_missing_bucket_is_an_outage(bucket, monkeypatch):
    """A node passes over a damaged snapshot, and waits out an outage."""
    for name, value in bucket.variables().items():
        monkeypatch.setenv(name, value)
    store, blob = BucketStore(s3.URL, "store"), blobs.name_of(bytes(PIECE_BYTES + 1))
    for first_piece in (None, bytes(PIECE_BYTES)):
        if first_piece:
            await store.write("alice", blob, [first_piece])
        assert not await store.has("alice", blob)
        with pytest.raises(blobs.Damaged):
            await store.read_piece("alice", blob, 1)
    with pytest.raises(Unreachable, match="there is no such bucket"):
        await BucketStore("s3://no-such-bucket", "store").read_piece("alice", blob, 0)
