"""The working folder and the variables of a job that runs in a copy of its sent folder."""

import posixpath
from collections.abc import Mapping

from sublet.contracts.shell import FOLDER_LISTS
from sublet.contracts.snapshots import SentFolder


def working_folder(sent: SentFolder, cwd: str | None, copy: str) -> str:
    return posixpath.normpath(f"{copy}/{sent.within(cwd) or ''}")


def variables(sent: SentFolder, copy: str, env: Mapping[str, str], may_import: bool) -> dict[str, str]:
    """`copy` is where the guest finds it. A node with an allowlist lets no job choose where code is found."""
    added = {"SUBLET_SYNC_DIR": copy, "SUBLET_SYNC_SOURCE": sent.folder}
    if sent.imports and may_import:
        first = (posixpath.normpath(f"{copy}/{it}") for it in sent.imports)
        added["PYTHONPATH"] = ":".join(filter(None, (*first, env.get("PYTHONPATH"))))
    for name in env.keys() & FOLDER_LISTS if may_import else ():
        added[name] = ":".join(it for entry in env[name].split(":") for it in _copy_first(sent, copy, entry))
    return added


def _copy_first(sent: SentFolder, copy: str, entry: str) -> tuple[str, ...]:
    """The original stays on a search path, since it may hold what was not sent, such as a virtualenv."""
    inner = sent.within(entry) if entry.startswith("/") else None
    return (entry,) if inner is None else (posixpath.normpath(f"{copy}/{inner}"), entry)
