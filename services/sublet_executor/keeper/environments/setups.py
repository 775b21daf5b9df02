"""Runs a job's set-up, unless its user's cache has a run of the same command that met the same files."""

from __future__ import annotations

import os
import re
import select
from contextlib import suppress

from sublet_executor.keeper.environments import children, entries, python_envs, working_folders
from sublet_executor.keeper.environments.cache_layout import FILES, SETUPS
from sublet_executor.keeper.environments.folder_watch import (
    FolderWatch,
    fingerprint,
    is_environment,
    listing_of,
)
from sublet_executor.keeper.protocol import CannotRun
from sublet_executor.keeper.run_ranks import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    from sublet_executor.keeper.environments.images import Image
    from sublet_executor.keeper.environments.registry_proxy import RegistryProxy
    from sublet_executor.keeper.protocol import Environment

    class _Record(TypedDict):
        # The fingerprint that each path must have. None says that only the job that ran the set-up may use it.
        needs: dict[str, str] | None
        # The copy or the shared folder, if anything in the entry names it.
        folder: str | None
        made: list[str]
        environment: str | None


_LOCK_FILES = (
    *("uv.lock", "uv.toml", "pyproject.toml", ".python-version", "pylock.toml", "poetry.lock", "pdm.lock"),
    *("requirements.txt", "constraints.txt", "setup.py", "setup.cfg", "Pipfile.lock", "pixi.lock"),
    *("environment.yml", "environment.yaml", "conda-lock.yml", "package-lock.json", "Cargo.lock"),
)
# A member of a uv workspace has these above it.
_WORKSPACE_FILES = ("uv.lock", "pyproject.toml")
# Installers and compilers read these unasked.
_BUILD_VARIABLES = (
    r"(PIP|UV|POETRY|CMAKE|NVCC|DS_BUILD)_\w+|CC|CXX|(C|CXX|CPP|LD)FLAGS|"
    r"CUDA_(HOME|PATH)|FORCE_CUDA|TORCH_CUDA_ARCH_LIST|HF_HOME|HF_HUB_CACHE|TORCH_HOME"
)
_POLL_SECONDS = 0.02
_MOST_SCRIPT_BYTES = 2**16
# In an entry: the set-up's home, if the job's own is deleted with its lease.
_HOME = "home"
_NAMES_FOLDER = 'grep -rqF --exclude=direct_url.json -e "$1" "$2" || find "$2" -lname "$1/*" | grep -q .'


def _named_files(command: str, folder: str) -> list[str]:
    """The files that a command names, but for those that it redirects output to."""
    words = re.findall(r"[^\s;&|<>()'\"=]+", re.sub(r">+\s*\S+", " ", command))
    return [path for it in words if os.path.isfile(path := os.path.join(folder, it))]


def _lock_files(cwd: str) -> list[str]:
    depth = cwd.rstrip("/").count("/")
    above = (f"{'../' * up}{it}" for up in range(1, depth + 1) for it in _WORKSPACE_FILES)
    return [os.path.relpath(f"{cwd}/{it}") for it in (*_LOCK_FILES, *above)]


def _with_scripts(command: str, folder: str) -> str:
    texts = [command]
    for path in _named_files(command, folder):
        with suppress(OSError), open(path, "rb") as file:
            texts += [os.fsdecode(file.read(_MOST_SCRIPT_BYTES))] if path.endswith(".sh") else []
    return "\n".join(texts)


class Setup:
    def __init__(
        self, wanted: Environment, env: dict[str, str], job_command: list[str], image: Image | None
    ) -> None:
        self._wanted, self._env, self._image = wanted, env, image
        self._command = wanted["setup"] or ""
        self._folder = working_folders.current(wanted["is_own_copy"])
        self._cwd = os.getcwd()
        # Paths are relative to this. A job that starts deep in its copy may read and write all of it.
        self._top = os.path.realpath(env["SUBLET_SYNC_DIR"]) if wanted["is_own_copy"] else self._cwd
        self._within = os.path.relpath(self._cwd, self._top)
        self._text = _with_scripts(self._command, self._cwd)
        self._fingerprints: dict[str, str] = {}
        self._has_lease_home = env.get("HOME") == wanted["lease_home"]
        # Only in a shared folder can the job not be shown the environment at .venv afterwards.
        self._job_needs_dot_venv = self._folder.is_shared and ".venv" in _with_scripts(
            " ".join(job_command), "."
        )

    def apply(self, proxy: RegistryProxy) -> str | None:
        """Find or run the set-up, and give the job its files and variables. Raises `CannotRun`.

        Returns the Python environment that it made, if any.
        """
        folder = f"{self._wanted['cache']}/{SETUPS}/{self._key()}"
        os.chdir(self._top)
        found = entries.find(folder, self._fits)
        self._fingerprints.clear()  # the set-up that this job may wait for can change them
        entry, record = found or entries.find_or_build(
            folder,
            self._fits,
            lambda entry: self._run(entry, proxy),
            "waiting for another job here to finish the same set-up",
        )
        environment = record["environment"]
        is_outside = environment and environment.startswith(f"{entry}/{python_envs.PROJECT}")
        dot_venv = {os.path.normpath(f"{self._within}/.venv"): environment} if is_outside else {}
        self._folder.give(entry, record["made"], dot_venv)
        if self._has_lease_home:
            for name in os.listdir(f"{entry}/{_HOME}"):
                with suppress(FileExistsError):
                    os.symlink(f"{entry}/{_HOME}/{name}", f"{self._env['HOME']}/{name}")
            self._env["PATH"] += f":{entry}/{_HOME}/.local/bin"
        python_envs.activate(entry, self._text, environment, self._env)
        if not environment and (lacked := self._env.get("VIRTUAL_ENV")) and not os.path.isdir(lacked):
            say(f"this node lacks {lacked}, and the set-up made no other Python environment")
            del self._env["VIRTUAL_ENV"]
        os.chdir(self._cwd)
        return environment  # type: ignore[no-any-return]

    def _key(self) -> str:
        env, named = self._env, set(re.findall(r"\$\{?(\w+)", self._text))
        # These differ for each lease, but lead to the same files.
        named -= {"HOME", "PWD"}
        variables = sorted(
            it for it in env.items() if it[0] in named or re.fullmatch(_BUILD_VARIABLES, it[0])
        )
        pythons = (f"{it}/python3" for it in env["PATH"].split(":"))
        python = None if self._image else next(filter(os.path.exists, pythons), None)
        return entries.key(
            *(self._command, variables, self._job_needs_dot_venv, self._has_lease_home),
            *(type(self._folder).__name__, self._within if self._wanted["is_own_copy"] else self._cwd),
            self._image.root if self._image else python and (python, os.path.realpath(python)),
        )

    def _fits(self, entry: str, record: _Record) -> bool:
        needs = record["needs"]
        if needs is None or record["folder"] not in (None, self._top):
            return False
        return all(self._fingerprint(path) == it for path, it in needs.items())

    def _fingerprint(self, path: str) -> str:
        if path not in self._fingerprints:
            self._fingerprints[path] = fingerprint(path)
        return self._fingerprints[path]

    def _run(self, entry: str, proxy: RegistryProxy) -> _Record:
        say(f"running the set-up: {self._command}")
        locks = {path: fingerprint(path) for path in _lock_files(self._cwd)}
        kept = self._wanted["kept"] if self._folder.is_shared else []
        watch = FolderWatch([*self._wanted["nodes_folders"], *(f"{self._cwd}/{it}" for it in kept)])
        try:
            code = self._execute(entry, proxy, watch)
        finally:
            watch.close()
        if code:
            raise CannotRun(
                f"its set-up exited with code {code}, so the command never ran{self._advice(code, proxy)}",
                "setup_failed",
            )
        return self._record(entry, locks, watch)

    def _advice(self, code: int, proxy: RegistryProxy) -> str:
        if code == 127:
            return (
                "; a program that it needs is not on the node, or the sandbox hides it; install it in the "
                "set-up, as in 'pip install uv && uv sync', or ask the admin to put it in /usr/local/bin"
            )
        return proxy.advice()

    def _execute(self, entry: str, proxy: RegistryProxy, watch: FolderWatch) -> int:
        env, text = self._env | proxy.open(), self._text
        if self._has_lease_home:
            files, home = f"{self._wanted['cache']}/{FILES}", f"{entry}/{_HOME}"
            os.mkdir(home)
            os.symlink(files, f"{home}/.cache")
            env = {"UV_PYTHON_INSTALL_DIR": f"{files}/uv-python"} | env
            env |= {"HOME": home, "PATH": f"{env['PATH']}:{home}/.local/bin"}
        env = python_envs.for_setup(entry, self._cwd, env, text, self._job_needs_dot_venv or ".venv" in text)

        def enter() -> None:
            os.chdir(self._cwd)
            if self._image:
                self._image.enter()
            self._folder.enter_for_setup(entry)

        pid = children.start(python_envs.script(entry, self._command), env, enter)
        while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            select.select([watch.descriptor] if watch.descriptor >= 0 else [], [], [], _POLL_SECONDS)
            watch.read()
        return children.wait(pid)

    def _record(self, entry: str, locks: dict[str, str], watch: FolderWatch) -> _Record:
        def outside_environments(paths: set[str]) -> set[str]:
            return {it for it in paths if os.path.dirname(it) not in watch.environments}

        changed = sorted(outside_environments(watch.changed))
        # Those that were there before count if the set-up ran their Python, or installed in them.
        own = self._env.get("UV_PROJECT_ENVIRONMENT")
        used = list(
            filter(is_environment, [os.path.normpath(os.path.join(self._within, own))] if own else [])
        )
        used += [it for it in watch.environments if f"{it}/pyvenv.cfg" in watch.opened | watch.changed]
        used += [it for it, before in watch.environments.items() if fingerprint(it) != entries.key(before)]
        read = {
            *outside_environments(watch.opened),
            *used,
            *map(os.path.normpath, _named_files(self._command, self._within)),
        }
        needs = {path: fingerprint(path) for path in read.union(changed, watch.searched)}
        # A lock file that was edited while the set-up ran must not pass for the one that was installed.
        needs |= {path: it for path, it in locks.items() if it or path not in changed}
        is_reusable = True
        if self._wanted["is_own_copy"]:
            # What was made must be absent from the next copy. What any other overwritten file held is not known.
            within = tuple(f"{it}/" for it in changed)
            needs = {path: it for path, it in needs.items() if not path.startswith(within)}
            needs |= {it: listing_of(watch.names_before[it]) for it in watch.searched}
            needs |= {path: locks.get(path, "") for path in changed}
            is_reusable = watch.is_complete and watch.existed.intersection(changed) <= locks.keys()
        made = self._folder.keep(entry, changed)
        new = [it for it in made if is_environment(working_folders.kept_at(entry, it))]
        new += filter(is_environment, changed)
        environment = python_envs.chosen(entry, self._text, new, used)
        names_folder = not self._wanted["is_own_copy"] or children.succeeds(_NAMES_FOLDER, self._top, entry)
        return {
            "needs": needs if is_reusable else None,
            "folder": self._top if names_folder else None,
            "made": made,
            "environment": environment,
        }
