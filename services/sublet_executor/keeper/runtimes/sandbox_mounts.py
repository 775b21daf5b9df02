"""Turns what a sandbox is to show into bubblewrap's arguments. It runs under the guest's account."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    # What to do at a path: "read", "write", "device", "hide", or the lease's own folder to put there.
    Rule = tuple[str, str]

_FLAGS = {"read": "--ro-bind", "write": "--bind", "device": "--dev-bind"}
# These are the sandbox's own. An empty /run hides the sockets of daemons that would run things outside.
_FIXED = {"/proc": "--proc", "/dev": "--dev", "/dev/shm": "--tmpfs", "/run": "--tmpfs"}


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _by_path(rules: list[Rule]) -> dict[str, tuple[str, str]]:
    """Give each path its flag and its source. Of two rules for one path, the later holds.

    A folder is shown at its real path, so that no second name for it can lead past a cover.
    """
    mounts = {path: (flag, "") for path, flag in _FIXED.items()}
    for path, action in rules:
        private = action.startswith("/")
        if not (private or os.path.exists(path)):  # it is missing, or out of this account's reach
            continue
        if (real := os.path.realpath(path)) != path:
            mounts[path] = "--symlink", real
        if private:
            mounts[real] = "--bind", action
        elif action != "hide":
            mounts[real] = _FLAGS[action], real
        elif real not in _FIXED:
            mounts[real] = ("--tmpfs", "") if os.path.isdir(real) else ("--ro-bind", os.devnull)
    return mounts


def _shown_as(rules: list[Rule], path: str) -> str | None:
    """The flag with which the host's own folder at this real path is shown, if it is."""
    mounts = _by_path(rules)
    above = max((it for it in mounts if is_within(path, it)), key=len, default=None)
    return mounts[above][0] if above and mounts[above][1] == above else None


def is_shown(rules: list[Rule], path: str) -> bool:
    return _shown_as(rules, path) is not None


def is_writable(rules: list[Rule], path: str) -> bool:
    return _shown_as(rules, path) == "--bind"


def covered_within(rules: list[Rule], folder: str) -> list[str]:
    """The host's paths inside a folder that the sandbox hides."""
    return [
        path
        for path, (flag, source) in _by_path(rules).items()
        if is_within(path, folder) and source != path and flag != "--symlink" and os.path.exists(path)
    ]


def arguments(rules: list[Rule], shm_bytes: int) -> list[str]:
    """List the mounts, each after those above it. With `shm_bytes`, /dev/shm holds no more than that."""
    mounts = _by_path(rules)
    made: dict[str, tuple[str, str]] = {}
    words: list[str] = []
    for path in sorted(mounts):
        flag, source = mounts[path]
        above = max((it for it in made if is_within(path, it)), key=len, default=None)
        above_flag, above_source = made[above] if above else ("", "")
        on_the_host = above is not None and above_source == above
        if above_flag == "--symlink" or (flag == "--symlink" and on_the_host):
            continue
        if path not in _FIXED and (flag == "--tmpfs" or source == os.devnull) and not on_the_host:
            # There is nothing to hide. But the way to a mount must not be writable, since what it got would be lost.
            leads_to_a_mount = any(it != path and is_within(it, path) for it in mounts)
            if not (above_flag == "--bind" and leads_to_a_mount):
                continue
        made[path] = flag, source
        words += ["--size", str(shm_bytes)] if shm_bytes and path == "/dev/shm" and not source else []
        words += [flag, source, path] if source else [flag, path]
    empty = [path for path, (flag, _) in made.items() if flag in ("--tmpfs", "--dev") and path != "/dev/shm"]
    return words + [word for path in (*empty, *({"/"} - made.keys())) for word in ("--remount-ro", path)]
