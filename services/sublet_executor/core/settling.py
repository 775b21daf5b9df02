"""Decides which of a kept folder's files are whole, and so may be saved.

A name that was renamed into the top of the folder is whole at once. Any other file is whole once it has been closed
and unchanged for a while, and so have the others of its group, and none of them is plainly cut short.

Time here is how long the guest has run. It stands still once the guest is told to stop, or ends, because a dead
writer leaves every file closed and unchanged.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Literal, NamedTuple

from sublet.files.relative_paths import ancestors, is_under, joined, last_name, parent
from sublet.units import format_duration
from sublet_executor.core import file_kinds
from sublet_executor.core.file_kinds import Kind
from sublet_executor.core.rhythm import LEAST_QUIET_SECONDS, QUIET_SECONDS, Rhythm

# After this long with no rest, what is whole by itself is no longer held back by the files beside it.
_PATIENCE_SECONDS = 2 * QUIET_SECONDS
_LOG_SECONDS = 60
_COMPLAIN_SECONDS = 120
# A file server's clock may be ahead of this node's.
_SKEW_NANOSECONDS = 10**8
# This many new files in one folder are separate results, whatever their names.
_MANY = 16


class Found(NamedTuple):
    """What a listing shows of one path."""

    kind: Literal["file", "folder", "link"]
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    mode: int
    # Where a link leads, or the text of a file that is short enough to be a name.
    target: str = ""


class Rename(NamedTuple):
    at_ns: int
    # The file has since been closed by a writer.
    closed_since: bool = False


class Choice(NamedTuple):
    """How the next snapshot differs from the last."""

    take: Mapping[str, Found]
    drop: frozenset[str]
    # These may grow while they are read. Those that hold lines are cut at the last line's end.
    growing: frozenset[str] = frozenset()
    # The Unix time of the newest work that it takes. None if it takes only logs and the like.
    work_at: float | None = None


class _Unsaved:
    """A file that differs from the last snapshot, or is not in it."""

    def __init__(self, path: str, found: Found, clock: float) -> None:
        self.found = found
        self.kind: Kind = file_kinds.kind_of(path)
        self.group = file_kinds.group_of(path)
        self.series = file_kinds.series_of(path)
        # Text and pictures have a rhythm of their own.
        self.family = file_kinds.series_of(f"{self.group}/" if self.kind == "state" else path)
        self.since = self.changed_at = self.opened_at = self.rested_at = clock
        self.is_open = True
        self.only_grew = True


class Settling:
    """One kept folder. `saved` is what the last snapshot holds. Only a job's first node writes a layout's last file."""

    def __init__(self, saved: dict[str, Found], first_node: bool) -> None:
        self.saved = saved
        self.listing: Mapping[str, Found] = {}
        self._first_node = first_node
        self._clock = self._logs_saved_at = 0.0
        self._unsaved: dict[str, _Unsaved] = {}
        self._rhythm = Rhythm()
        self._flaws: dict[str, str] = {}

    def observe(
        self, listing: Mapping[str, Found], clock: float, open_among: Callable[[list[str]], Collection[str]]
    ) -> None:
        """Take a listing. `open_among` says which of some files are open for writing."""
        before, unsaved = self.listing, {}
        for path, found in listing.items():
            if found.kind == "folder" or self.saved.get(path) == found:
                continue
            it = unsaved[path] = self._unsaved.get(path) or _Unsaved(path, found, clock)
            was = before.get(path)
            it.rested_at = self._clock if self._has_rested(it) else it.rested_at
            if was != found:
                grew = was is not None and was.inode == found.inode and was.size < found.size
                was_closed = path not in self._unsaved or not it.is_open
                if not grew and was_closed and (it.kind == "state" or (it.kind == "light" and was)):
                    self._rhythm.note_write(it.family, it.series, clock)
                it.only_grew &= grew or was is None
                it.opened_at = clock if was_closed else it.opened_at
                it.found, it.changed_at, it.is_open = found, clock, True
        doubtful = [path for path, it in unsaved.items() if it.is_open and it.kind != "log"]
        still_open = open_among(doubtful)
        for path in doubtful:
            unsaved[path].is_open, unsaved[path].changed_at = path in still_open, clock
        self.listing, self._unsaved, self._clock = listing, unsaved, clock

    def is_settled_after(self, choice: Choice) -> bool:
        """Whether this choice leaves out no part of a checkpoint."""
        return all(it.kind != "state" or path in choice.take for path, it in self._unsaved.items())

    @property
    def seconds_to_next_look(self) -> float:
        waiting = [it for it in self._unsaved.values() if it.kind in ("state", "light")]
        if any(it.kind == "state" and self._quiet_for(it) < 1 for it in waiting):
            return 0.05
        return 0.25 if waiting else 1

    def left_out(self) -> list[str]:
        return sorted(path for path, it in self._unsaved.items() if it.kind in ("state", "light"))

    def complaint(self) -> tuple[str, str] | None:
        """A path that has waited long to be saved, and why. One that holds back others is named before them."""
        long_ago, for_long = self._clock - _COMPLAIN_SECONDS, f"for over {format_duration(_COMPLAIN_SECONDS)}"
        found = []
        for path, it in self._unsaved.items():
            if it.since >= long_ago or it.kind not in ("state", "light") or file_kinds.is_lock(path):
                continue
            if flaw := self._flaws.get(it.group):
                found.append((0, it.group or path, flaw))
            elif it.is_open and it.opened_at < long_ago:
                found.append((1, path, f"has been open for writing {for_long}"))
            elif it.rested_at < long_ago:
                found.append((2, path, f"has been changing {for_long}"))
            else:
                found.append((3, path, f"has waited {for_long} for the files beside it to rest"))
        return min(found)[1:] if found else None

    def choose_before_start(self, is_cut_short: Callable[[str], bool]) -> Choice:
        """What the user's own folder holds before the guest starts. The guest may change it, and then be evicted.

        This only adds to the snapshot, since it makes no new generation.
        """
        not_folders = {path for path, it in self.saved.items() if it.kind != "folder"}
        groups: defaultdict[str, list[str]] = defaultdict(list)
        for path, it in self._unsaved.items():
            if not (
                it.is_open or it.kind in ("log", "draft") or path in self.saved or is_under(path, not_folders)
            ):
                groups[file_kinds.step_folder_of(path) or path].append(path)
        paths = {
            it for group, each in groups.items() if not self._flaw(group, each, is_cut_short) for it in each
        }
        paths |= {above for it in paths for above in ancestors(it) if above not in self.saved}
        return Choice({it: self.listing[it] for it in paths}, frozenset())

    def choose(
        self,
        renames: Mapping[str, Rename],
        open_among: Callable[[list[str]], Collection[str]],
        is_cut_short: Callable[[str], bool],
        ending: Literal["killed", "stopped", "finished"] | None = None,
    ) -> Choice:
        """What to save now. A guest that `stopped` exited with code 0 after SIGTERM, and one that `finished` unasked."""
        if ending == "finished":
            take = {path: it for path, it in self.listing.items() if self.saved.get(path) != it}
            return Choice(
                take, frozenset(self.saved.keys() - self.listing.keys()), work_at=_newest(take.values())
            )
        groups: defaultdict[str, list[str]] = defaultdict(list)
        for path, it in self._unsaved.items():
            if it.kind != "log":
                groups[it.group].append(path)
        committed = self._committed(renames, open_among)
        whole, growing = {path for path in self._unsaved if is_under(path, committed)}, set[str]()
        busy = any(
            it.kind in ("state", "draft") and not self._has_rested(it) for it in self._unsaved.values()
        )
        taken_groups, self._flaws = set[str](), {}
        for group, paths in groups.items():
            paths = [it for it in paths if it not in whole]
            ready = paths if ending == "stopped" else self._ready_among(group, paths, busy)
            ready = [it for it in ready if self._unsaved[it].kind != "draft"]
            if ready and (flaw := self._flaw(group, ready, is_cut_short)):
                self._flaws[group] = flaw
            elif reopened := open_among(ready):
                for path in reopened:
                    self._unsaved[path].is_open = True
            else:
                whole.update(ready)
                if all(self._unsaved[it].kind != "state" or it in whole for it in paths):
                    taken_groups.update(group for it in ready if self._unsaved[it].kind == "state")
            growing.update(it for it in paths if it not in whole and self._is_growing_text(it))
        whole -= {path for path in whole if self._points_at_unsaved(path, whole)}
        return self._choice(whole, growing, committed, taken_groups, ending is not None)

    def note_saved(self, choice: Choice) -> None:
        for path in choice.drop:
            self.saved.pop(path, None)
        self.saved.update(choice.take)
        for path, found in choice.take.items():
            if it := self._unsaved.get(path):
                it.since = self._clock
                if it.found == found:
                    del self._unsaved[path]
        self._logs_saved_at = self._clock

    def _quiet_for(self, it: _Unsaved) -> float:
        return self._rhythm.quiet_seconds(it.family, it.series)

    def _has_rested(self, it: _Unsaved, seconds: float | None = None) -> bool:
        return not it.is_open and self._clock - it.changed_at >= (seconds or self._quiet_for(it))

    def _ready_among(self, group: str, paths: list[str], folder_is_busy: bool) -> list[str]:
        unsaved = self._unsaved
        # Trainer writes its state last. With several ranks, another's file may come later still.
        finished = all(f"{group}/{it}" in self.listing for it in ("trainer_state.json", "rng_state.pth"))
        seconds = LEAST_QUIET_SECONDS if finished else None
        rested = [it for it in paths if self._has_rested(unsaved[it], seconds)]
        restless = set(paths).difference(rested)
        if not rested or file_kinds.step_folder_of(f"{group}/"):
            return [] if restless else rested
        patient = all(self._clock - unsaved[it].since < _PATIENCE_SECONDS for it in paths)
        if patient:
            return [] if restless or folder_is_busy else rested
        writing = [it for it in restless if unsaved[it].kind != "light"]
        if not writing:
            return rested
        # A file that has stayed open across two writes of another is no part of that one's checkpoint.
        opened_at = max(unsaved[it].opened_at if unsaved[it].is_open else self._clock for it in writing)
        is_apart = partial(self._rhythm.was_written_twice_since, clock=opened_at)
        if apart := [it for it in rested if is_apart(unsaved[it].family, unsaved[it].series)]:
            return apart
        # Among files that never all rest, those that are new and stand alone are taken one by one.
        new = [it for it in rested if it not in self.saved and unsaved[it].kind != "draft"]
        taken_numbers = set(map(file_kinds.number_in, writing))
        if len(new) >= _MANY and not any(map(file_kinds.is_shard, new)):
            return [it for it in new if file_kinds.number_in(it) not in taken_numbers - {None}]
        return [it for it in new if file_kinds.number_in(it) not in {None, *taken_numbers}]

    def _is_growing_text(self, path: str) -> bool:
        it = self._unsaved[path]
        is_text = it.kind == "light" and it.found.kind == "file" and file_kinds.holds_lines(path)
        restless = not self._has_rested(it) and self._clock - it.since >= _PATIENCE_SECONDS
        return is_text and it.only_grew and restless

    def _flaw(self, group: str, paths: list[str], is_cut_short: Callable[[str], bool]) -> str | None:
        """Why files that have come to rest are not whole all the same."""
        for folder in {parent(it) for it in paths}:

            def has(name: str, folder: str = folder) -> bool:
                return joined(folder, name) in self.listing

            if has("checkpoint-is-incomplete.txt"):
                return "is marked as incomplete"
            if not self._first_node:
                continue
            if re.fullmatch(r"checkpoint-\d+", last_name(folder)) and not has("trainer_state.json"):
                state = file_kinds.series_of(f"{folder}/trainer_state.json")
                others = (it for it in (*self.listing, *self.saved) if it.endswith("/trainer_state.json"))
                if has("training_args.bin") or state in map(file_kinds.series_of, others):
                    return "has no trainer_state.json"
            shards = [self.listing[it] for it in paths if it.endswith(".distcp") and parent(it) == folder]
            metadata = self.listing.get(joined(folder, ".metadata"))
            if any(metadata is None or metadata.mtime_ns < it.mtime_ns for it in shards):
                return "has no .metadata that is newer than its shards"
        cut = next((it for it in paths if self.listing[it].kind == "file" and is_cut_short(it)), None)
        return cut and f"has a file that is cut short ({last_name(cut)})"

    def _committed(
        self, renames: Mapping[str, Rename], open_among: Callable[[list[str]], Collection[str]]
    ) -> set[str]:
        """The names that were renamed into place and are unchanged since, and what those that are pointers name."""
        beneath: defaultdict[str, list[str]] = defaultdict(list)
        for path in self.listing if renames else ():
            beneath[path.partition("/")[0]].append(path)
        committed = set()
        for name, rename in renames.items():
            top = self.listing.get(name)
            if top is None or (rename.closed_since and top.mtime_ns >= top.ctime_ns):
                continue
            # A rename sets ctime alone, and a write sets both.
            limit_ns = max(top.ctime_ns, rename.at_ns + _SKEW_NANOSECONDS)
            for root in filter(None, (name, self._pointed_at(name))):
                paths = [it for it in beneath[root.partition("/")[0]] if is_under(it, {root})]
                is_new = root not in self.saved or any(it in self._unsaved for it in paths)
                late = any(
                    min(self.listing[it].mtime_ns, self.listing[it].ctime_ns) >= limit_ns for it in paths
                )
                if is_new and not late and not open_among([it for it in paths if it in self._unsaved]):
                    committed.add(root)
        return committed

    def _pointed_at(self, path: str) -> str | None:
        """What a link leads to within the folder, or the neighbour that a file like `latest` names."""
        found, above = self.listing[path], parent(path)
        if not found.target:
            return None
        named = joined(above, found.target)
        if found.kind == "file" and found.target.isdecimal():
            numbered = re.compile(rf"{re.escape(above)}/?[^/]*?(?<!\d)0*{int(found.target)}")
            folders = (it for it, each in self.listing.items() if each.kind == "folder")
            named = next((it for it in folders if numbered.fullmatch(it)), named)
        return named if named in self.listing and not is_under(path, {named}) else None

    def _points_at_unsaved(self, path: str, whole: set[str]) -> bool:
        if not (target := self._pointed_at(path)):
            return False
        waiting = (
            it for it, each in self._unsaved.items() if each.kind in ("state", "light") and it not in whole
        )
        return any(is_under(it, {target}) for it in waiting)

    def _choice(
        self, whole: set[str], growing: set[str], committed: set[str], taken_groups: set[str], is_last: bool
    ) -> Choice:
        listing, unsaved = self.listing, self._unsaved
        committed = {it for it in committed if it in whole or listing[it].kind == "folder"}
        state = [it for it in whole if unsaved[it].kind == "state" or is_under(it, committed)]
        has_state = bool(state) or any(
            it.kind == "file" and file_kinds.kind_of(path) == "state" for path, it in self.saved.items()
        )
        work = state if has_state else whole | growing
        if whole or growing or is_last or self._clock - self._logs_saved_at >= _LOG_SECONDS:
            # A log must not bring back a step's folder that is otherwise left out.
            logs = (path for path, it in unsaved.items() if it.kind == "log" and path not in whole)
            known = {file_kinds.step_folder_of(it) for it in whole} | self.saved.keys() | {None}
            growing.update(it for it in logs if file_kinds.step_folder_of(it) in known)
        paths = whole | growing | {it for it in listing if committed and is_under(it, committed)}
        paths |= {above for it in paths for above in ancestors(it)}
        take = {it: listing[it] for it in paths if self.saved.get(it) != listing[it]}
        drop = self._replaced(take, state, committed, taken_groups) if take else frozenset[str]()
        return Choice(take, drop, frozenset(growing), _newest(listing[it] for it in work))

    def _replaced(
        self, take: Mapping[str, Found], state: list[str], committed: set[str], taken_groups: set[str]
    ) -> frozenset[str]:
        """The deleted paths to leave out. A deleted checkpoint stays until something newer is saved in its place."""
        kept = self.saved | dict(take)
        gone = {path: it for path, it in self.saved.items() if path not in self.listing}
        newest: dict[str, int] = {}
        for path, it in kept.items() if gone else ():
            if it.kind != "folder" and path not in gone:
                series = file_kinds.series_of(path)
                newest[series] = max(newest.get(series, 0), it.mtime_ns)
        not_folders = {path for path, it in take.items() if it.kind != "folder"}
        all_saved = bool(state) and all(
            it.kind != "state" or path in take for path, it in self._unsaved.items()
        )
        superseded = {
            file_kinds.step_folder_of(path) or path
            for path, it in gone.items()
            if it.kind != "folder" and newest.get(file_kinds.series_of(path), 0) >= it.mtime_ns
        }
        drop = set()
        for path, it in gone.items():
            step = file_kinds.step_folder_of(path)
            # A folder that is half removed stays whole in the snapshot.
            vanished = (step or file_kinds.group_of(path) or path) not in self.listing
            if it.kind != "folder" and (
                is_under(path, committed | not_folders)
                or file_kinds.group_of(path) in taken_groups
                or file_kinds.kind_of(path) != "state"
                or ((step or path) in superseded and step not in self.listing)
                or (vanished and all_saved)
            ):
                drop.add(path)
        needed = {
            above for path in kept.keys() - drop if kept[path].kind != "folder" for above in ancestors(path)
        }
        return frozenset(
            drop | {path for path, it in gone.items() if it.kind == "folder" and path not in needed}
        )


def _newest(found: Iterable[Found]) -> float | None:
    return max((it.ctime_ns / 1e9 for it in found if it.kind != "folder"), default=None)
