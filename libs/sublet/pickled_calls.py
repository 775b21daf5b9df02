"""Carries pickled calls to the jobs that run them, and their results back. submitit and Hydra both use it.

Calls travel inside the submission if they fit, and otherwise in a folder that the job must be able to read.
A result is a file in the job's checkpoint folder, so it comes back from a job that can write nowhere else.
"""

import base64
import errno
import io
import lzma
import os
import pickle
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import cloudpickle

if TYPE_CHECKING:
    from sublet.client.sync import Client
    from sublet.contracts.jobs import Job

_CALLS_VARIABLE = "SUBLET_CALLS"
_FOLDER_VARIABLE = "SUBLET_CALLS_FOLDER"
# The limits on calls inside a submission. Every task's record repeats them, and every task unpacks them all.
_MOST_PACKED_BYTES = 64 * 2**10
_MOST_REPEATED_BYTES = 32 * 2**20
_MOST_UNPACKED_BYTES = 64 * 2**20
_STEP_BYTES = 2**18


class Sent(NamedTuple):
    # The variables to give the job.
    env: dict[str, str]
    # The file of each call, unless they are all in `env`.
    files: list[Path]


class _Reduced:
    def __init__(self, reduction: tuple[Any, ...]) -> None:
        self._reduction = reduction

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        if type(value) is not CodeType:
            return super().reducer_override(value)
        nameless = _Reduced(self.dispatch_table[CodeType](value))
        return methodcaller("replace", co_filename=value.co_filename), (nameless,)


def dumps(call: object) -> bytes:
    """Pickle a call, with the names of its functions' files, which cloudpickle drops and tracebacks need."""
    _Pickler(file := io.BytesIO()).dump(call)
    return file.getvalue()


def interpreter(python: str | None, options: Mapping[str, Any]) -> str:
    """The Python for a job with these options: the one given, or that of its own environment, or else this one."""
    return python or ("python3" if options.get("setup") or options.get("image") else sys.executable)


def send(calls: Sequence[bytes], shared: bytes, folder: Path, cwd: str) -> Sent:
    """Prepare calls for jobs that start in `cwd`. Every job also gets `shared`. `folder` is made if it is needed."""
    header = pickle.dumps((sys.implementation.cache_tag, _own_import_path(), shared))
    if packed := _pack([header, *calls]):
        return Sent({_CALLS_VARIABLE: base64.b64encode(packed).decode()}, [])
    folder.mkdir(parents=True)
    (folder / "shared.pkl").write_bytes(header)
    files = [folder / f"{number}.pkl" for number in range(len(calls))]
    for file, call in zip(files, calls, strict=True):
        file.write_bytes(call)
    # A relative path also holds in a copy of the working folder.
    path = folder.relative_to(cwd) if folder.is_relative_to(cwd) else folder
    return Sent({_FOLDER_VARIABLE: str(path)}, files)


def _own_import_path() -> list[str]:
    """The folders of this program's own modules. Installed packages are left to the job's Python."""
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    folders = dict.fromkeys(Path(it).resolve() for it in sys.path if os.path.exists(it or "."))
    return [
        str(it)
        for it in folders
        if not it.is_relative_to(standard) and {"site-packages", "dist-packages"}.isdisjoint(it.parts)
    ]


def _pack(parts: list[bytes]) -> bytes | None:
    """Compress the parts, or return None as soon as they are known to be too large."""
    if sum(map(len, parts)) > _MOST_UNPACKED_BYTES:
        return None
    limit = min(_MOST_PACKED_BYTES, _MOST_REPEATED_BYTES // len(parts))
    data, compressor, packed = pickle.dumps(parts), lzma.LZMACompressor(preset=2), b""
    for start in range(0, len(data), _STEP_BYTES):
        packed += compressor.compress(data[start : start + _STEP_BYTES])
        if len(packed) > limit:
            return None
    packed += compressor.flush()
    return packed if len(packed) <= limit else None


def receive(number: int) -> tuple[bytes, bytes]:
    """In a job: return one call and the shared part, and add the submitter's import path to this one."""
    if packed := os.environ.pop(_CALLS_VARIABLE, None):
        header, *calls = pickle.loads(lzma.decompress(base64.b64decode(packed)))
        call = calls[number]
    else:
        folder = Path(in_this_job(os.environ.pop(_FOLDER_VARIABLE)))
        try:
            header, call = (folder / "shared.pkl").read_bytes(), (folder / f"{number}.pkl").read_bytes()
        except OSError as error:
            sys.exit(
                f"sublet: the functions and their arguments are too large to travel inside the submission, and "
                f"this job cannot read them from {folder} ({error.strerror}); use a folder that the nodes share, "
                "show in guests.readable and let the guests' account read, or with sync one that is sent, "
                "or pass large data by a file's name"
            )
    python, path, shared = pickle.loads(header)
    if python != sys.implementation.cache_tag:
        sys.exit(
            f"sublet: {sys.executable} is {sys.implementation.cache_tag} and the submitter is {python}, "
            "so it cannot run the submitter's functions; name another interpreter with the option python"
        )
    sys.path[:] = dict.fromkeys([*map(in_this_job, path), *sys.path])
    return call, shared


def in_this_job(path: str) -> str:
    """In a job: where a path of the submitter's is. One inside the folder that `sync` sent is in the job's copy."""
    source = os.environ.get("SUBLET_SYNC_SOURCE")
    if source and Path(path).is_relative_to(source):
        return str(os.environ["SUBLET_SYNC_DIR"] / Path(path).relative_to(source))
    return path


def checkpoint_file(name: str) -> Path:
    """In a job: the path of a file that follows it to its next attempt, and that `fetch` can get."""
    return Path(os.environ["SUBLET_CHECKPOINT_DIR"], name)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that takes its name only when it is whole."""
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(draft, "wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def could_not_write(error: BaseException) -> bool:
    """Whether this is what a program gets for writing where a sandbox, or the guests' account, may only read."""
    return isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES)


def bring_back(client: "Client", job_id: str, warn: Callable[[str], None]) -> None:
    """Put what a job with `sync` wrote in its copy into the folder that was sent."""
    if left := client.bring_back(job_id).left:
        path, why = min(left.items())
        warn(
            f"Job {job_id} has files like {path} that were not brought back: {why}; see: sublet get {job_id} --to DIR"
        )


def fetch(client: "Client", job: "Job", name: str, to: Path) -> None:
    """Fetch a file of the job's checkpoint folder. Raises `SubletError` if the job saved none of that name."""
    path = f"sublet-checkpoint/{name}" if job.keep or job.sync else name
    with tempfile.TemporaryDirectory(prefix=".sublet-", dir=to.parent) as folder:
        client.get(job.id, path, to=folder)
        Path(folder, path).replace(to)
