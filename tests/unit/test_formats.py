"""What is published or stored: schemas stay current, and stored records of every version still open."""

import gzip
import json
import re
from functools import reduce
from operator import getitem
from pathlib import Path
from unittest.mock import AsyncMock

import jsonschema
import msgspec
import pytest

from sublet import SubletError
from sublet.contracts.backup import BackupLine, SavedPolicyRecord
from sublet.contracts.base import Message, encode
from sublet.contracts.credentials import BrokerSettings, Credentials, Roster
from sublet.contracts.jobs import Job
from sublet.contracts.journal import Batch, NodeRecord
from sublet.contracts.leases import LeaseEnded, NodeLimits, SetDrains
from sublet.contracts.policies import Leader, PolicySet, Record
from sublet.contracts.stored import NewerRecord, decode_stored
from sublet.contracts.usage import HostLimits
from sublet_admin import backup
from sublet_executor.peers.unrecorded_outcomes import UnrecordedOutcomes
from sublet_scheduler.journal import Journal, decode
from sublet_warden.saved_limits import Saved
from tests.support.samples import grant
from tools import schemas

STORED = Path(__file__).parents[1] / "stored"


def test_schemas_are_current():
    assert {file.name: file.read_text() for file in schemas.FOLDER.iterdir()} == schemas.generate(), (
        "run: make schemas"
    )


def test_schemas_accept_real_messages_and_refuse_wrong_ones():
    def valid(name, message):
        return jsonschema.Draft202012Validator(
            json.loads((schemas.FOLDER / f"{name}.json").read_text())
        ).is_valid(message)

    assert valid("submission", {"command": ["python", "x.py"], "owner": "alice", "ttl_seconds": 1800})
    assert not valid("submission", {"command": ["python"], "ttl": 1800})
    assert valid("lease_command", json.loads(encode(grant())))
    assert not valid("lease_event", json.loads(encode(grant())))


def contains(whole, part):
    """Later versions may add fields, and must keep the rest."""
    if isinstance(part, dict):
        return all(key == "v" or contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return all(contains(*pair) for pair in zip(whole, part, strict=True))
    return whole == part


def test_a_journal_batch_of_version_1_opens_whole():
    stored = (STORED / "v1/journal_batch.json").read_bytes()
    assert contains(json.loads(encode(decode(stored, 1, Batch))), json.loads(stored))


async def test_saved_outcomes_of_version_1_open_whole():
    outcomes = list(UnrecordedOutcomes(str(STORED / "v1")).outcomes.values())
    assert contains(json.loads(encode(outcomes)), json.loads((STORED / "v1/outcomes.json").read_bytes()))


def test_a_wardens_file_of_version_1_opens_whole():
    stored = (STORED / "v1/warden.json").read_bytes()
    assert contains(json.loads(encode(decode_stored(stored, Saved, "it"))), json.loads(stored))


@pytest.mark.parametrize(
    ("data", "message"), [(b'{"v": 2, "jobs": 1}', "newer Sublet"), (b'{"v": 1', "record 5 is damaged")]
)
def test_a_journal_that_cannot_be_read_stops_the_scheduler_with_the_cause(data, message):
    with pytest.raises(SubletError, match=message):
        decode(data, 5, Batch)


KINDS = {
    "journal": Batch,
    "policy": Record | Leader,
    "backup": BackupLine,
    "roster": Roster,
    "credentials": Credentials,
    "broker": BrokerSettings,
    "outcomes": LeaseEnded,
    "limits": HostLimits,
    "drains": SetDrains,
}
# The first release wrote these from its own types, with every field set, and every end reason.
EVERY_FIELD = [json.loads(line) for line in (STORED / "v1/every_field.jsonl").read_text().splitlines()]


def first(name):
    return json.loads(json.dumps(next(record for kind, record in EVERY_FIELD if kind == name)))


@pytest.mark.parametrize(("name", "record"), EVERY_FIELD)
def test_every_field_of_version_1_opens_whole(name, record):
    opened = decode_stored(json.dumps(record).encode(), KINDS[name], "it")
    assert contains(json.loads(encode(opened)), record)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("change", "sign"), [({"v": 99}, "version 99"), ({"warp": None}, "`$.warp`")])
def test_each_kind_of_newer_record_is_refused_by_name(name, change, sign):
    with pytest.raises(NewerRecord, match=rf"the {name} was written by a newer Sublet .*{re.escape(sign)}"):
        decode_stored(encode(first(name) | change), KINDS[name], f"the {name}")


@pytest.mark.parametrize(
    ("steps", "field", "sign"),
    [
        (["jobs", 0], "warp", "`$.jobs[0].warp`"),
        (["jobs", 0, "attempts", 0, "parts", 0, "outcome"], "warp", ".parts[0].outcome.warp`"),
        (["nodes", "x", "drains", 0], "warp", "`$.nodes[...].drains[0].warp`"),
        (["jobs", 0], "state", "'new' - at `$.jobs[0].state`"),
    ],
)
def test_a_journal_with_an_unknown_field_or_value_at_any_depth_is_refused(steps, field, sign):
    batch = first("journal")
    reduce(getitem, steps, batch)[field] = "new"
    with pytest.raises(NewerRecord, match=f"journal record 5 .*{re.escape(sign)}"):
        decode(encode(batch), 5, Batch)


def test_a_record_with_a_garbled_name_is_said_to_be_newer_or_damaged():
    with pytest.raises(NewerRecord, match=r"`\$.revisiom`.*upgrade this one, or .* damaged"):
        decode_stored(encode(Roster(())).replace(b"revision", b"revisiom"), Roster, "it")


async def test_the_journal_splits_large_records_of_nodes_so_that_each_message_fits():
    record = NodeRecord(limits=NodeLimits(users=tuple(f"user{it:06}" for it in range(25_000))))
    nodes, bus = {f"n{it}": record for it in range(4)}, AsyncMock()
    await Journal(bus, None, "test").write((), nodes)
    sent = [call.args[1] for call in bus.store.await_args_list]
    assert max(map(len, sent)) < 2**20
    assert {name: it for data in sent for name, it in decode(data, 1, Batch).nodes.items()} == nodes


def test_a_client_reads_a_job_with_a_field_that_it_does_not_know():
    (job,) = first("journal")["jobs"]
    assert msgspec.convert(job | {"warp": 9}, Job) == msgspec.convert(job, Job)


class Raised(Message, frozen=True, kw_only=True):
    v: int = 2


class Kept(Message, frozen=True):
    pass


def test_raising_one_kinds_version_leaves_the_others_alone():
    assert (Raised().v, Kept().v) == (2, 1)
    for record in (Raised(v=1), Raised(), Kept()):
        assert decode_stored(encode(record), Raised | Kept, "it") == record
    for data in (encode(Raised(v=3)), encode(Kept(v=2)), b'{"type": "another"}'):
        with pytest.raises(NewerRecord):
            decode_stored(data, Raised | Kept, "it")


def test_a_backup_that_holds_a_newer_policy_record_is_refused(tmp_path):
    (tmp_path / "backup.gz").write_bytes(gzip.compress(encode(SavedPolicyRecord(PolicySet(v=2))) + b"\n"))
    with pytest.raises(NewerRecord, match=r"backup\.gz was written by a newer Sublet"):
        list(backup.lines(tmp_path / "backup.gz"))
