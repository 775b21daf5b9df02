"""The admin's folder: what removing a member deletes, and what a failed write says."""

import pytest

from sublet import SubletError
from sublet.contracts.credentials import Member
from sublet_admin.fleet_folder import FleetFolder, new_member


@pytest.fixture
def folder(tmp_path):
    made = FleetFolder(tmp_path / "fleet")
    made.create(["127.0.0.1"], [new_member("alice", "user"), new_member("bob", "user")], None)
    return made


def test_removing_a_member_deletes_only_what_was_issued(folder):
    notes = folder.path / "users/alice/notes/handed over.txt"
    notes.parent.mkdir()
    notes.touch()
    for name in ("alice", "bob"):
        folder.withdraw(Member(name, "user", ""))
    assert sorted((folder.path / "users").rglob("*")) == [notes.parents[1], notes.parent, notes]


@pytest.mark.parametrize("name", ["", "..", "../scheduler", "{tmp}/fleet/scheduler"])
def test_a_name_in_the_roster_cannot_lead_out_of_its_folder(folder, tmp_path, name):
    before = set(tmp_path.rglob("*"))
    folder.withdraw(Member(name.format(tmp=tmp_path), "user", ""))
    assert set(tmp_path.rglob("*")) == before


def test_a_full_disk_is_named(disk):
    (disk.path / "fleet").mkdir()
    disk.fill()
    with pytest.raises(SubletError, match=r"cannot write .*fleet/.*: No space left"):
        FleetFolder(disk.path / "fleet").create(["127.0.0.1"], [], None)
