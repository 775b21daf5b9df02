"""What is published or stored: schemas stay current, and stored records of every version still open."""

import json
from pathlib import Path

import jsonschema
import msgspec
import pytest

from sublet import SubletError
from sublet.contracts.base import encode
from sublet.contracts.journal import Batch
from sublet_executor.peers.unrecorded_outcomes import UnrecordedOutcomes
from sublet_scheduler.journal import decode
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
    assert contains(json.loads(encode(msgspec.json.decode(stored, type=Saved))), json.loads(stored))


@pytest.mark.parametrize(
    ("data", "message"), [(b'{"v": 2, "jobs": 1}', "newer Sublet"), (b'{"v": 1', "record 5 is damaged")]
)
def test_a_journal_that_cannot_be_read_stops_the_scheduler_with_the_cause(data, message):
    with pytest.raises(SubletError, match=message):
        decode(data, 5, Batch)
