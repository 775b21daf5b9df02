"""The three kinds of working folder, and how each gets what a cached set-up made there. Paths are relative to it."""

from __future__ import annotations

import os
from contextlib import suppress

from sublet_executor.keeper.environments import children, folder_watch
from sublet_executor.keeper.protocol import CannotRun
from sublet_executor.keeper.runtimes import stand_in_mounts

# In an entry: what the set-up made in the working folder.
_MADE = "made"
_COPY = 'cp -a --parents --reflink=auto --remove-destination -t "$@"'
_NAMES_AT_ONCE = 1000


def _is_installed(path: str) -> bool:
    """Whether jobs can share a folder. Each gets its own copy of any other, since it may write its results there."""
    return os.path.basename(path) == "node_modules" or folder_watch.is_environment(path)


def _copy(source: str, target: str, paths: list[str]) -> None:
    for start in range(0, len(paths), _NAMES_AT_ONCE):
        some = paths[start : start + _NAMES_AT_ONCE]
        children.run_tool(f'cd "$1" && shift && {_COPY}', source, target, "--", *some)


class SharedFolder:
    """A folder that lasts, and that the guest can write. What a set-up makes stays there."""

    is_shared = True

    def enter_for_setup(self, entry: str) -> None:
        """This is called in the set-up's own process."""

    def keep(self, entry: str, changed: list[str]) -> list[str]:
        """Keep what a set-up made, and return its paths."""
        return []

    def give(self, entry: str, made: list[str], dot_venv: dict[str, str]) -> None:
        """Put what was kept in the job's folder, and show the environment in `dot_venv` at the path that is its key."""


class OwnCopy(SharedFolder):
    """A folder that each attempt gets anew."""

    is_shared = False

    def keep(self, entry: str, changed: list[str]) -> list[str]:
        made = [it for it in changed if os.path.lexists(it)]
        os.mkdir(f"{entry}/{_MADE}")
        _copy(".", f"{entry}/{_MADE}", made)
        for path in filter(_is_installed, made):
            children.remove(path)
        return made

    def give(self, entry: str, made: list[str], dot_venv: dict[str, str]) -> None:
        kept = f"{entry}/{_MADE}"
        links = {it: f"{kept}/{it}" for it in made if _is_installed(f"{kept}/{it}")}
        _copy(kept, os.getcwd(), [it for it in made if it not in links])
        for path, target in (dot_venv | links).items():
            with suppress(FileExistsError):
                os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
                os.symlink(target, path)


class ReadOnlyFolder(SharedFolder):
    """A folder that the guest cannot write. A set-up may still add names to it, which only its jobs see."""

    is_shared = False

    def __init__(self) -> None:
        self._path = os.getcwd()

    def enter_for_setup(self, entry: str) -> None:
        # The user's own virtualenv could not be updated, so the set-up is left to make another.
        names = [it for it in os.listdir() if not folder_watch.is_environment(it)]
        os.mkdir(f"{entry}/{_MADE}")
        try:
            stand_in_mounts.take_own_mounts()
            stand_in_mounts.cover(self._path, names, f"{entry}/{_MADE}")
        except OSError as error:
            raise self._cannot_mount(error) from None
        os.chdir(self._path)

    def keep(self, entry: str, changed: list[str]) -> list[str]:
        kept = f"{entry}/{_MADE}"
        for name in os.listdir(kept):
            if os.path.lexists(name) and not folder_watch.is_environment(name):  # it was only a mount point
                is_folder = os.path.isdir(f"{kept}/{name}") and not os.path.islink(f"{kept}/{name}")
                (os.rmdir if is_folder else os.unlink)(f"{kept}/{name}")
        return os.listdir(kept)

    def give(self, entry: str, made: list[str], dot_venv: dict[str, str]) -> None:
        sources = dot_venv | {it: f"{entry}/{_MADE}/{it}" for it in made}
        # A kept folder, or a file that the user has added since, is not covered.
        sources = {
            name: it for name, it in sources.items() if not os.path.lexists(name) or _is_installed(name)
        }
        if sources:
            try:
                stand_in_mounts.take_own_mounts()
                stand_in_mounts.cover(self._path, [it for it in os.listdir() if it not in sources])
                for name, source in sources.items():
                    stand_in_mounts.show(source, f"{self._path}/{name}", writable=_is_installed(source))
                stand_in_mounts.make_read_only(self._path)
            except OSError as error:
                raise self._cannot_mount(error) from None
            os.chdir(self._path)

    def _cannot_mount(self, error: OSError) -> CannotRun:
        return CannotRun(
            f"cannot write to the working folder {self._path}, nor mount a set-up's files there "
            f"({error.strerror}); give a --cwd that the job can write to"
        )


def current(is_own_copy: bool) -> SharedFolder:
    if is_own_copy:
        return OwnCopy()
    return SharedFolder() if os.access(".", os.W_OK) or os.getcwd() == "/" else ReadOnlyFolder()


def kept_at(entry: str, path: str) -> str:
    return f"{entry}/{_MADE}/{path}"
