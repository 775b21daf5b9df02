"""Lists what is sent of a folder, and what is left out. No link is followed. Every call blocks."""

import hashlib
import marshal
import os
import stat
import time
from collections import Counter
from contextlib import suppress

from sublet.contracts.snapshots import MAX_FILES
from sublet.errors import SubletError
from sublet.files import ignore_rules
from sublet.files.folder_tree import FOLDER, closing
from sublet.files.ignore_rules import ENVIRONMENT, GENERATED, GIT_FILE, OWN_FILE, SECRET, IgnoreFile
from sublet.files.send_cache import Remembered, Stamp
from sublet.units import format_size, plural

_SPECIAL = "sockets, pipes and devices"
_MAX_PATH_CHARACTERS = 2000
_MOST_NAMED = 6
_LARGEST = 3
# A file that changed this lately could change again and keep its times. The second is for whole seconds.
_TICK_NANOSECONDS, _COARSE_TICK_NANOSECONDS = 5 * 10**7, 2 * 10**9


class Listing:
    """Paths are relative to `top`. Making one raises `SubletError` or `OSError`."""

    def __init__(self, top: str, before: Remembered) -> None:
        self.top = top
        self.files: dict[str, Stamp] = {}
        self.links: dict[str, str] = {}
        # Each with its mode.
        self.folders: dict[str, int] = {}
        # Each with why. A folder's path ends in a slash.
        self.left_out: dict[str, str] = {}
        # The files that may differ from those that were last sent.
        self.changed: set[str] = set()
        self.remembered = Remembered({}, set(), {})
        self._before = before
        self._began_ns = time.time_ns()
        waiting = [("", ignore_rules.inherited(top))]
        while waiting:
            above, rules = waiting.pop()
            # It may have been removed meanwhile.
            with (
                suppress(FileNotFoundError),
                closing(os.open(f"{top}/{above}".rstrip("/"), FOLDER)) as descriptor,
            ):
                waiting += self._list(above, descriptor, rules)

    @property
    def size_bytes(self) -> int:
        return sum(it[1] for it in self.files.values())

    def fingerprint(self) -> bytes:
        """With no file changed, it is the same for the same manifest."""
        return _digest((len(self.files), "\0".join(self.files), self.links, self.folders))

    def _list(
        self, above: str, descriptor: int, rules: tuple[IgnoreFile, ...]
    ) -> list[tuple[str, tuple[IgnoreFile, ...]]]:
        """List one folder, whose path is empty or ends in a slash. Returns those inside it."""
        folder, inner = f"{self.top}/{above}", []
        with os.scandir(descriptor) as entries:
            found = {f"{it.name}/" if it.is_dir(follow_symlinks=False) else it.name: it for it in entries}
        if (
            above
            and (why := ignore_rules.reason_by_names_in(found))
            and not ignore_rules.is_asked_for(rules, folder)
        ):
            self.left_out[above] = why
            del self.folders[above[:-1]]
            return []
        for name in (GIT_FILE, OWN_FILE):
            rules += ignore_rules.read(folder, name) if name in found else ()
        verdicts = self._verdicts(folder, list(found), rules)
        for name, entry in found.items():
            if name in verdicts:
                self.left_out[above + name] = verdicts[name]
                continue
            try:
                it = entry.stat(follow_symlinks=False)
                if stat.S_ISREG(it.st_mode):
                    self._add_file(above + name, it, rules)
                elif stat.S_ISDIR(it.st_mode):
                    self.folders[above + entry.name] = it.st_mode & 0o777
                    inner.append((above + name, rules))
                elif stat.S_ISLNK(it.st_mode):
                    self.links[above + name] = self._target(folder, os.readlink(name, dir_fd=descriptor))
                else:
                    self.left_out[above + name] = _SPECIAL
            except FileNotFoundError:
                continue
        if len(above) > _MAX_PATH_CHARACTERS:
            raise SubletError(
                f"a path in {self.top} is over {_MAX_PATH_CHARACTERS:,} characters long; shorten it"
            )
        return inner

    def _verdicts(self, folder: str, names: list[str], rules: tuple[IgnoreFile, ...]) -> dict[str, str]:
        key = _digest((folder, "\0".join(names), [tuple(it) for it in rules]))
        if (verdicts := self._before.verdicts.get(key)) is None:
            verdicts = {name: why for name in names if (why := _why_left_out(folder, name, rules))}
        if len(self.files) + len(self.folders) + len(self.links) + len(names) - len(verdicts) > MAX_FILES:
            tops = Counter(it.partition("/")[0] for it in self.files)
            tops[folder.removeprefix(f"{self.top}/").partition("/")[0] or "."] += len(names)
            raise SubletError(
                f"{self.top} has over {MAX_FILES:,} files to send, many of them in {tops.most_common(1)[0][0]}; "
                f"name what the job does not need in {OWN_FILE}"
            )
        self.remembered.verdicts[key] = verdicts
        return verdicts

    def _add_file(self, path: str, it: os.stat_result, rules: tuple[IgnoreFile, ...]) -> None:
        stamp = it.st_mode, it.st_size, it.st_mtime_ns, it.st_ctime_ns, it.st_ino
        if self._before.stamps.get(path) == stamp:
            has_key = path in self._before.keys
            self.remembered.stamps[path] = stamp
        else:
            has_key = it.st_size <= ignore_rules.MOST_SEARCHED_BYTES and _holds_a_key(f"{self.top}/{path}")
            tick = _TICK_NANOSECONDS if it.st_ctime_ns % 10**9 else _COARSE_TICK_NANOSECONDS
            if it.st_ctime_ns < self._began_ns - tick:
                self.remembered.stamps[path] = stamp
            self.changed.add(path)
        if has_key:
            self.remembered.keys.add(path)
            if not ignore_rules.is_asked_for(rules, f"{self.top}/{path}"):
                self.left_out[path] = SECRET
                self.changed.discard(path)
                return
        self.files[path] = stamp

    def _target(self, folder: str, target: str) -> str:
        """A link into the folder must lead into the copy, and any other to where it leads now."""
        whole = os.path.normpath(os.path.join(folder, target))
        if not f"{whole}/".startswith(f"{self.top}/"):
            return whole
        leaves = os.path.normpath(f"{folder.removeprefix(f'{self.top}/')}{target}").startswith("../")
        return os.path.relpath(whole, folder) if leaves or os.path.isabs(target) else target

    def report(self) -> list[str]:
        """What is largest and what is left out, as lines for the user."""
        sizes: dict[str, int] = {}
        for path, stamp in self.files.items():
            name = path[: path.find("/") + 1] or path
            sizes[name] = sizes.get(name, 0) + stamp[1]
        largest = sorted(sizes, key=lambda it: (-sizes[it], it))[:_LARGEST]
        line = f"{self.top} has {plural(len(self.files), 'file')} to send, {format_size(sum(sizes.values()))}"
        named = ", ".join(f"{it} ({format_size(sizes[it])})" for it in largest)
        lines = [f"{line}; the largest: {named}" if named else line]
        for why in (SECRET, ENVIRONMENT, OWN_FILE, GIT_FILE, GENERATED, _SPECIAL):
            if paths := [path for path, it in self.left_out.items() if it == why]:
                lines.append(f"left out ({why}): {some_of(paths)}")
        if outside := [path for path, target in self.links.items() if target.startswith("/")]:
            lines.append(f"sent as links, without what they lead to outside the folder: {some_of(outside)}")
        return lines


def some_of(paths: list[str]) -> str:
    """Name the first few, with folders and what is nearest the top first."""
    ordered = sorted(paths, key=lambda it: (it.rstrip("/").count("/"), not it.endswith("/"), it))
    more = f" and {len(paths) - _MOST_NAMED:,} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(ordered[:_MOST_NAMED]) + more


def _why_left_out(folder: str, name: str, rules: tuple[IgnoreFile, ...]) -> str | None:
    why = ignore_rules.reason_by_name(name.rstrip("/"))
    if why and (name.startswith(".sublet-") or not ignore_rules.is_asked_for(rules, folder + name)):
        return why
    return ignore_rules.ignored_by(rules, folder + name)


def _holds_a_key(path: str) -> bool:
    with open(path, "rb", buffering=0) as file:
        return ignore_rules.holds_a_key(file.read(ignore_rules.MOST_SEARCHED_BYTES))


def _digest(value: tuple[object, ...]) -> bytes:
    # Later versions of the format also record which objects are shared.
    return hashlib.sha256(marshal.dumps(value, 2)).digest()  # type: ignore[arg-type]
