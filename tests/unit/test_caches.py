"""Users' caches on real folders: what is deleted, and when."""

import os
from pathlib import Path

import pytest

from sublet.config import load
from sublet_executor.core import cache_room
from sublet_executor.workspace import caches as caches_module
from sublet_executor.workspace.caches import Caches

MIB, GIB = 2**20, 2**30
MODELS = "files/huggingface/hub"


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setattr(caches_module, "_MEASURING_SHARE", float("inf"))

    def make(cap="3MiB", floor="0"):
        flags = {"guests.cache_per_user": cap, "guests.min_free_disk": floor, "node.directory": str(tmp_path)}
        return Caches(load.load(flags=flags), "unused")

    return make


def fill(caches, lease_id, user="alice", **ages):
    """Open a cache, and download a model of 1.25 MiB for each name, which was last used so many seconds ago."""
    cache = Path(caches.open(lease_id, user, None))
    for name, age in ages.items():
        (model := cache / MODELS / name).mkdir(parents=True)
        (model / "weights").write_bytes(os.urandom(5 * MIB // 4))
        for path in (model / "weights", model):
            os.utime(path, (10**9 - age, 10**9 - age))
    return cache


def tidy(caches):
    stopped = []
    caches.tidy(lambda lease_id, cause: stopped.append((lease_id, cause.reason)))
    return stopped


def test_the_model_unused_the_longest_goes_whole_and_with_it_the_set_ups_that_may_need_it(make):
    caches = make()
    cache, others = fill(caches, "a", new=1, old=3, middle=2), fill(caches, "b", "bob", ancient=9)
    (cache / "setups/key").mkdir(parents=True)
    caches.close("a")
    caches.close("b")
    tidy(caches)
    assert (sorted(os.listdir(cache / MODELS)), os.listdir(others / MODELS)) == (
        ["middle", "new"],
        ["ancient"],
    )
    assert (os.listdir(cache), len(os.listdir(caches.path))) == (["files"], 2)
    assert Path(make().open("c", "alice", None)) == cache


def test_a_cache_in_use_loses_nothing_but_counts_toward_quotas_and_is_replaced(make):
    caches = make()
    cache = fill(caches, "a", one=1, two=2, three=3)
    fill(caches, "b")
    tidy(caches)
    assert caches.excess_of("a") == pytest.approx(0.375 * MIB, rel=0.1)
    caches.close("b")
    tidy(caches)
    assert (fill(caches, "c") != cache, len(os.listdir(cache / MODELS))) == (True, 3)
    caches.close("a")
    tidy(caches)
    assert not cache.exists()


def test_under_the_floor_idle_caches_go_and_then_the_guests_of_the_largest(make, monkeypatch):
    monkeypatch.setattr(caches_module, "_SHORT_SECONDS", -1)
    caches = make(floor="1000000GiB")
    idle, busy = fill(caches, "a", one=1), fill(caches, "b", "bob", one=1)
    fill(caches, "c", "carol")
    caches.close("a")
    assert (tidy(caches), os.listdir(idle / MODELS)) == ([], [])
    assert [tidy(caches), tidy(caches)] == [[], [("b", "host_short")]]
    caches.close("b")
    tidy(caches)
    assert not busy.exists()


def test_a_cache_that_was_half_deleted_when_the_executor_died_is_never_used_again(make, monkeypatch):
    caches = make(cap="1")
    cache = fill(caches, "a", one=1)
    fill(caches, "b")
    caches.close("b")
    tidy(caches)
    caches.close("a")
    with monkeypatch.context() as patch:
        patch.setattr(caches_module.lease_folders, "remove", lambda path: None)
        tidy(caches)
    tidy(restarted := make())
    assert (os.listdir(restarted.path), fill(restarted, "c") != cache) == ([], True)


def test_no_link_in_a_cache_is_followed(make, tmp_path):
    (outside := tmp_path / "outside/hub/model").mkdir(parents=True)
    caches = make(cap="1")
    (files := fill(caches, "a") / "files").mkdir()
    (files / "huggingface").symlink_to(tmp_path / "outside")
    caches.close("a")
    tidy(caches)
    assert (os.listdir(files), outside.exists()) == ([], True)


def test_with_a_cap_of_0_no_job_sees_anothers_files(make):
    caches = make(cap="0")
    fill(caches, "a", one=1)
    caches.close("a")
    assert os.listdir(fill(caches, "b")) == []


def test_a_part_that_could_never_fit_costs_no_other():
    parts = [cache_room.Part("c", "small", 1, used_at=0), cache_room.Part("c", "huge", 20, used_at=9)]
    assert [it.path for it in cache_room.to_delete(parts, 11, cap_bytes=10)] == ["huge"]


def test_caches_leave_most_of_a_nearly_full_disk():
    floor = cache_room.floor(None, 200 * GIB, free_bytes=GIB, held_bytes=3 * GIB)
    assert (floor, cache_room.room(floor, GIB, 3 * GIB)) == (2 * GIB, GIB)
