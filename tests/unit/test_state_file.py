"""The one mechanism behind every file that Sublet keeps."""

import asyncio
import errno
import os
import stat

import pytest

from sublet import SubletError
from sublet.contracts.base import Versioned
from sublet.host.state_file import Refuse, SetAside, StateFile


class Note(Versioned, frozen=True):
    text: str


def note_file(folder, rule=Refuse("get a new one")):  # noqa: B008
    return StateFile(folder / "note.json", Note, rule)


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_write_syncs_the_file_and_then_its_folder(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os,
        "fsync",
        lambda it: synced.append((stat.S_ISDIR(os.fstat(it).st_mode), os.listdir(tmp_path / "kept"))),
    )
    (tmp_path / "kept").mkdir()
    note_file(tmp_path / "kept").write(Note("a"))
    assert synced == [(False, [f"note.json.{os.getpid()}.tmp"]), (True, ["note.json"])]
    assert note_file(tmp_path / "kept").read() == Note("a")


def test_a_failed_write_names_the_file_and_leaves_the_old_one_alone(tmp_path, monkeypatch):
    file = note_file(tmp_path)
    file.write(Note("old"))
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(SubletError, match=r"cannot write .*note.json: No space left"):
        file.write(Note("new"))
    assert (file.read(), list(tmp_path.glob("note*"))) == (Note("old"), [file.path])


@pytest.mark.parametrize(
    "data", [b'{"v": 2, "text": 7}', b'[{"v": 1}, {"v": 2, "other": []}]', b'{"text": "a", "colour": "red"}']
)
@pytest.mark.parametrize("rule", [Refuse(""), SetAside("")])
def test_a_newer_file_is_refused_and_kept_whatever_its_shape(tmp_path, data, rule):
    file = note_file(tmp_path, rule)
    file.path.write_bytes(data)
    with pytest.raises(SubletError, match=r"note.json was written by a newer Sublet"):
        file.read()
    assert file.path.read_bytes() == data


@pytest.mark.parametrize("data", [b"", b'{"v": 1, "te', b"\0" * 20, b'{"v": 1}', b"\xff\xfe"])
def test_damage_follows_the_files_rule(tmp_path, caplog, data):
    (tmp_path / "note.json").write_bytes(data)
    with pytest.raises(SubletError, match=r"note.json is damaged \(.+\); get a new one"):
        note_file(tmp_path).read()
    assert note_file(tmp_path, SetAside("the note is lost")).read() is None
    assert "note.json is damaged" in caplog.text
    assert "the note is lost" in caplog.text
    assert (tmp_path / "note.json.damaged").read_bytes() == data


def test_only_a_file_that_does_not_exist_is_missing(tmp_path):
    file = note_file(tmp_path, SetAside(""))
    assert file.read() is None
    file.path.mkdir()
    with pytest.raises(SubletError, match=r"cannot read .*note.json: Is a directory"):
        file.read()


def test_a_file_with_no_end_is_damaged():
    with pytest.raises(SubletError, match="/dev/zero is damaged"):
        StateFile("/dev/zero", Note, Refuse("")).read()


async def test_a_kept_file_comes_back_after_a_failed_write_and_after_it_is_lost(tmp_path):
    async def until(condition):
        while not condition():
            await asyncio.sleep(0.001)

    file = note_file(tmp_path / "later")
    keeping = asyncio.create_task(file.keep(lambda: Note("a"), seconds=0.005))
    await until(lambda: file.problem)
    assert "later/note.json" in file.problem
    file.path.parent.mkdir()
    await until(lambda: file.problem is None)
    for damage in (file.path.unlink, lambda: file.path.write_bytes(b"")):
        damage()
        await until(lambda: file.path.exists() and file.path.stat().st_size)
        assert note_file(file.path.parent).read() == Note("a")
    keeping.cancel()
