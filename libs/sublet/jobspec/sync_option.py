"""The `sync` option: which folder it names, and where in that a job starts."""

import os

from sublet.contracts.snapshots import SentFolder
from sublet.errors import JobRejected

_Path = str | os.PathLike[str]


def to_send(folder: _Path) -> SentFolder:
    """A folder that has yet to be sent. Raises `JobRejected`."""
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise JobRejected('sync must be a folder\'s name, like "."')
    real = os.path.realpath(os.path.expanduser(folder))
    if not os.path.isdir(real):
        raise JobRejected(
            f"cannot send {real}, which is not a folder; give --sync your project's, like: --sync ."
        )
    if f"{os.path.realpath(os.path.expanduser('~'))}/".startswith(f"{real.rstrip('/')}/"):
        raise JobRejected(
            f"--sync would send all of {real}, with your whole home; give it your project's folder"
        )
    return SentFolder(folder=real)


def resolve(given: _Path | SentFolder, cwd: _Path | None) -> tuple[SentFolder, str]:
    """The job's `sync` and `cwd`. A caller who is outside the folder, and names no other, starts at its top."""
    sent = given if isinstance(given, SentFolder) else to_send(given)
    here, start = os.getcwd(), os.path.realpath(os.path.expanduser(cwd or "."))
    return sent, sent.folder if start == here and sent.within(start) is None else start
