"""The working folder and the variables of a job that runs in a copy of its sent folder."""

import posixpath
from collections.abc import Mapping

from sublet.contracts.snapshots import SentFolder


def working_folder(sent: SentFolder, cwd: str | None, copy: str) -> str:
    return posixpath.normpath(f"{copy}/{sent.within(cwd) or ''}")


def variables(sent: SentFolder, copy: str, env: Mapping[str, str], may_import: bool) -> dict[str, str]:
    """`copy` is where the guest finds it. A node with an allowlist lets no job choose what Python imports."""
    added = {"SUBLET_SYNC_DIR": copy, "SUBLET_SYNC_SOURCE": sent.folder}
    if sent.imports and may_import:
        first = (posixpath.normpath(f"{copy}/{it}") for it in sent.imports)
        added["PYTHONPATH"] = ":".join(filter(None, (*first, env.get("PYTHONPATH"))))
    return added
