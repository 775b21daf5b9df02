"""Which files of a kept folder are saved, and what a restore does to a folder. The files and the writers are real."""

import hashlib
import mmap
import os
import random
import subprocess
import sys
import time
import zipfile

import pytest

from sublet.contracts.snapshots import PIECE_BYTES
from sublet_executor.core.rhythm import QUIET_SECONDS
from tests.support import writers
from tests.support.cluster import until
from tests.support.kept import Kept

RESTED = QUIET_SECONDS + 0.1


@pytest.fixture
def kept(tmp_path):
    with Kept(tmp_path / "out") as made:
        yield made


def write(kept, path, data=b"data"):
    (kept.path / path).parent.mkdir(parents=True, exist_ok=True)
    (kept.path / path).write_bytes(data)


def next_tick(folder):
    """Wait until a file's times would be later than now. Returns a time between those of earlier and later files."""
    at, probe = time.time(), folder.parent / "tick"
    until(lambda: probe.touch() or probe.stat().st_ctime > at)
    return at


def contents(*folders):
    files = (it for folder in folders for it in folder.rglob("*") if it.is_file() and not it.is_symlink())
    return sorted(hashlib.sha256(it.read_bytes()).digest() for it in files)


@pytest.mark.parametrize("style", writers.STYLES)
def test_whenever_a_writer_is_killed_no_torn_checkpoint_is_restored_and_no_rested_one_is_lost(
    tmp_path, style
):
    resumed = set()
    for seed in range(12):
        chance, root = random.Random(f"{style} {seed}"), tmp_path / str(seed)
        root.mkdir()
        command, rested = [sys.executable, "-S", writers.__file__, style, root / "out"], 0
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with Kept(root / "out") as kept, subprocess.Popen(command, **pipes) as writer:
            for _ in range(chance.randrange(1, 70)):
                name, step = writer.stdout.readline().decode().split()
                # A writer may stall for any time with a file open, or before the last file of a known layout.
                long = chance.choice([6, 30]) if chance.random() < 0.2 else 0.01
                seconds = {"rest": chance.choice([2, 6, 60]), "between": chance.choice([0, 0, 0.4])}.get(
                    name, long
                )
                kept.wait(seconds)
                rested = int(step) if name == "rest" and seconds > QUIET_SECONDS else rested
                writer.stdin.write(b"\n")
            writer.stdout.readline()
            writer.kill()
            writer.wait()
            kept.look("killed")
            before = contents(root / "out")
            kept.restore(root / "elsewhere")
            kept.restore(root / "out", [(kept.since, time.time())])
        step = writers.newest_step(style, root / "elsewhere")
        assert rested <= step == writers.newest_step(style, root / "out"), seed
        assert set(before) <= set(contents(root / "out", root / "out.set-aside")), "a file was deleted"
        resumed.add(step)
    assert len(resumed) > 2


def test_a_file_that_is_open_or_mapped_is_never_taken_and_its_death_does_not_make_it_whole(kept):
    write(kept, "a/mapped.bin", bytes(4096))
    with open(kept.path / "a/mapped.bin", "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with mapping, open(kept.path / "open.pt", "wb", 0) as file:
        file.write(b"half")
        assert kept.wait(200) == []
        assert kept.folder.settling.complaint()[1] == "has been open for writing for over 2m"
    assert (kept.look("killed"), kept.folder.settling.left_out()) == ([], ["a/mapped.bin", "open.pt"])
    assert kept.look("finished") == ["a/mapped.bin", "open.pt"]


def test_where_the_kernel_grants_no_lease_the_guests_own_files_tell(kept):
    kept.folder.is_remote = True
    with subprocess.Popen(["sh", "-c", "exec > a; echo x; exec cat"], cwd=kept.path, stdin=subprocess.PIPE):
        kept.guest.keeper_pid = os.getpid()
        until(lambda: (kept.path / "a").exists() and (kept.path / "a").read_text())
        assert kept.wait(30) == []
    assert kept.wait(RESTED) == ["a"]


def test_a_paused_guests_time_does_not_count(kept):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as guest:
        kept.guest.keeper_pid = os.getpid()
        until(lambda: kept.guest.clock() > 0.02)
        guest.send_signal(19)
        os.waitid(os.P_PID, guest.pid, os.WSTOPPED)
        paused = [kept.guest.clock() for _ in range(20)]
        guest.send_signal(18)
    assert paused[0] == paused[-1]


def test_a_file_that_its_format_shows_to_be_cut_short_is_not_taken(kept):
    with zipfile.ZipFile(kept.path / "last.ckpt", "w") as archive:
        archive.writestr("data.pkl", bytes(1000))
    whole = (kept.path / "last.ckpt").read_bytes()
    header = b'{"w": {"data_offsets": [0, 100]}}'
    tensors = len(header).to_bytes(8, "little") + header + bytes(100)
    for name, data in {"last.ckpt": whole, "a/model.safetensors": tensors, "b/empty.pt": b"x"}.items():
        write(kept, name, data[: len(data) // 2])
        assert name not in kept.wait(30)
        write(kept, name, data)
        assert name in kept.wait(30)


def test_a_rename_commits_at_once_with_what_it_points_at_unless_that_changes_afterwards(kept):
    for name, text in {"LATEST": None, "latest": "step-2", "latest_iteration.txt": "3"}.items():
        step = f"step-{len(kept.names) // 2 + 1}"
        write(kept, f"{step}/model.pt")
        (kept.path / "new").write_text(text) if text else (kept.path / "new").symlink_to(kept.path / step)
        (kept.path / "new").rename(kept.path / name)
        assert {name, f"{step}/model.pt"} <= set(kept.look("killed"))
    assert kept.folder.entries["LATEST"].target == "step-1"
    write(kept, "new")
    (kept.path / "new").rename(kept.path / "state")
    write(kept, "state", b"half")
    assert "state" not in kept.look("killed")


def test_a_pointer_is_not_saved_before_what_it_names(kept):
    write(kept, "latest", b"step-1")
    write(kept, "step-1/a")
    with open(kept.path / "step-1/b", "w"):
        assert kept.wait(60) == []
    assert kept.wait(RESTED) == ["latest", "step-1/a", "step-1/b"]


def test_logs_and_busy_text_hold_back_no_checkpoint_and_are_saved_to_their_last_whole_line(kept):
    write(kept, "model.pt")
    with (
        open(kept.path / "results.jsonl", "wb", 0) as lines,
        open(kept.path / "events.out.tfevents.1", "wb", 0) as log,
    ):
        for number in range(60):
            lines.write(b'\n{"a": %d' % number + b"}" * (number < 59))
            log.write(b"x")
            write(kept, f"samples/{number}.png")
            kept.wait(0.5)
        kept.wait(10)
    assert {"events.out.tfevents.1", "model.pt", "results.jsonl", "samples/9.png"} <= set(kept.names)
    kept.restore(kept.path.parent / "new")
    assert (kept.path.parent / "new/results.jsonl").read_text().endswith('{"a": 58}\n')
    assert kept.work_at is None, "with a checkpoint beside them, they make no new generation"


@pytest.mark.parametrize("name", ["model.pt", "epoch={}.ckpt", "checkpoint_{}/model.pt", "preds/{}.npy"])
def test_a_writer_that_never_rests_for_long_is_saved_all_the_same(kept, name):
    for number in range(40):
        next_tick(kept.path)
        write(kept, name.format(number), b"%d" % (number % 10))
        kept.wait(0.5)
    assert name.format(19 if "preds" in name else 39) in kept.names


def test_files_that_are_rewritten_together_are_not_mixed_when_one_is_late(kept):
    for number in range(6):
        for name in ("model.pt", "optimizer.pt"):
            next_tick(kept.path)
            write(kept, name, b"%d" % number)
            kept.wait(0.6 if name == "optimizer.pt" else 3 if number == 5 else 0)
            assert len({it.digest for it in kept.folder.entries.values()}) <= 1
    assert kept.names == ["model.pt", "optimizer.pt"]


def test_a_file_that_is_never_closed_holds_back_no_other_for_long_and_is_the_one_that_is_named(kept):
    complaints = set()
    with open(kept.path / "live.h5", "wb", 0) as live:
        for number in range(8):
            next_tick(kept.path)
            write(kept, "model.pt", b"%d" % number)
            for seconds in (1, 29):
                live.write(b"x")
                kept.wait(seconds)
                complaints.add(kept.folder.settling.complaint())
            assert kept.names == ["model.pt"] * (number > 1)
    assert complaints == {None, ("live.h5", "has been open for writing for over 2m")}


def test_a_slow_file_of_a_checkpoint_holds_back_the_rest_however_busy_a_third_is(kept):
    write(kept, "model.pt")
    with open(kept.path / "optimizer.pt", "wb", 0):
        for number in range(30):
            next_tick(kept.path)
            write(kept, "progress.bin", b"%d" % number)
            assert "model.pt" not in kept.wait(2)


def test_what_is_moved_aside_is_as_private_as_it_was(kept):
    began = next_tick(kept.path)
    write(kept, "private/torn.pt")
    (kept.path / "private").chmod(0o700)
    kept.path.chmod(0o750)
    kept.restore(kept.path, [(began, next_tick(kept.path))])
    (aside,) = kept.path.parent.glob("out.set-aside/*")
    assert [it.stat().st_mode & 0o777 for it in (aside, aside / "private")] == [0o750, 0o700]


def test_an_older_file_that_the_job_added_to_stays_if_no_snapshot_has_it(kept):
    write(kept, "results.csv", b"old\n")
    began = next_tick(kept.path)
    write(kept, "results.csv", b"old\nnew\n")
    assert kept.restore(kept.path, [(began, next_tick(kept.path))]) == []
    assert (kept.path / "results.csv").read_text() == "old\nnew\n"
    kept.restore(kept.path, [(began, next_tick(kept.path))], attempt=1)
    assert not (kept.path / "results.csv").exists(), "a fresh retry starts without it"


def test_the_save_before_the_start_replaces_nothing_and_takes_nothing_torn(kept):
    write(kept, "state.bin", b"good")
    kept.wait(RESTED)
    for path in ("state.bin", "earlier.bin", "checkpoint-9/training_args.bin"):
        write(kept, path, b"x")
    assert (kept.look(before_start=True), kept.folder.entries["state.bin"].size) == (
        ["earlier.bin", "state.bin"],
        4,
    )


def test_a_commit_is_saved_though_the_next_replaces_it_before_it_is_read(kept):
    def commit(data):
        write(kept, "draft", data)
        (kept.path / "draft").replace(kept.path / "state.bin")

    commit(b"1")
    assert (kept.look(meanwhile=lambda: commit(b"22")), kept.folder.entries["state.bin"].size) == (
        ["state.bin"],
        1,
    )
    assert (kept.look(), kept.folder.entries["state.bin"].size) == (["state.bin"], 2)


def test_a_small_file_that_stays_keeps_no_replaced_file_in_the_store(kept):
    for number in range(4):
        write(kept, "last.bin", os.urandom(9000))
        write(kept, f"note-{number}.bin", b"%d" % number)
        kept.wait(RESTED)
    needed = {blob for it in kept.folder.entries.values() for blob in it.blobs}
    assert sum(len(kept.blobs[it]) for it in needed) == 2 * 9000 + 4  # the first of each were packed together


def test_a_deleted_checkpoint_stays_until_a_newer_one_is_saved_and_only_changed_files_are_sent(kept):
    write(kept, "data.bin", bytes(2**21))
    write(kept, "step-1/model.pt")
    kept.wait(RESTED)
    (kept.path / "step-1/model.pt").unlink()
    (kept.path / "step-1").rmdir()
    write(kept, "notes.txt")
    assert kept.wait(60) == ["data.bin", "notes.txt", "step-1/model.pt"]
    write(kept, "step-2/model.pt")
    assert kept.wait(RESTED) == ["data.bin", "notes.txt", "step-2/model.pt"]
    assert ("step-1" in kept.folder.entries, kept.sent) == (False, 2**21 + 12)


def test_a_clean_stop_takes_what_looks_whole(kept):
    write(kept, "on-sigterm.pt")
    write(kept, "checkpoint-9/training_args.bin")
    assert kept.look("stopped") == ["on-sigterm.pt"]


def test_a_restore_touches_no_file_that_the_job_did_not_write(kept):
    write(kept, "mine.pt", b"before")
    (kept.path / "plots").mkdir()
    began = next_tick(kept.path)
    for name in ("model.pt", "edited.pt", "deleted.pt", "tree/a.pt"):
        write(kept, name, b"saved")
    kept.wait(RESTED)
    write(kept, "model.pt", b"torn")
    write(kept, "plots/torn.png")
    write(kept, "checkpoint-9/torn.pt")
    ended = next_tick(kept.path)
    write(kept, "edited.pt", b"by hand")
    write(kept, "checkpoint-12/copied.pt")
    (kept.path / "deleted.pt").unlink()
    (kept.path / "tree").rename(outside := kept.path.parent / "outside")
    (outside / "a.pt").unlink()
    (kept.path / "tree").symlink_to(outside)
    moved, left = kept.restore(kept.path, [(began, ended)])
    found = {str(it.relative_to(kept.path)): it.is_file() and it.read_text() for it in kept.path.rglob("*")}
    assert found == {
        "mine.pt": "before",
        "model.pt": "saved",
        "edited.pt": "by hand",
        "deleted.pt": "saved",
        "plots": False,
        "tree": False,
        "checkpoint-12": False,
        "checkpoint-12/copied.pt": "data",
    }
    (aside,) = kept.path.parent.glob("out.set-aside/job-*-before-attempt-2")
    assert ((aside / "model.pt").read_text(), len(contents(aside)), [*outside.iterdir()]) == ("torn", 3, [])
    assert (str(aside) in moved, "'edited.pt'" in left) == (True, True)


def test_names_times_and_modes_come_back_as_they_were(kept):
    names = ["é\n $(x)", os.fsdecode(b"latin\xe9"), "empty", "big"]
    for name, size in zip(names, (1, 2, 0, 9_000_000), strict=True):
        write(kept, f"a/{name}", random.Random(size).randbytes(size))
        os.utime(kept.path / "a" / name, ns=(0, 10**18 + size))
    (kept.path / "a/big").chmod(0o750)
    os.utime(kept.path / "a", (5, 5))
    os.mkfifo(kept.path / "pipe")
    kept.look("finished")
    kept.restore(new := kept.path.parent / "new")

    def facts(folder):
        paths = [folder / "a", *(folder / "a" / it for it in names)]
        return [(it.stat().st_mode, it.stat().st_mtime_ns, it.is_file() and it.read_bytes()) for it in paths]

    assert (facts(new) == facts(kept.path), os.listdir(new)) == (True, ["a"])


def test_files_that_are_the_same_are_sent_once(kept, tmp_path):
    """Lightning's best and last checkpoints can be the same."""
    data = random.Random(0).randbytes(PIECE_BYTES)
    for name in ("best.bin", "last.bin"):
        write(kept, name, data)
    assert (kept.look("finished"), kept.sent) == (["best.bin", "last.bin"], len(data))
    kept.restore(tmp_path / "next")
    assert [it.read_bytes() for it in (tmp_path / "next").iterdir()] == [data, data]
