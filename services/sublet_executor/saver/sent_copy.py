"""A lease's copy of the folder that was sent with its job. Every call blocks, and runs as the guest.

The job's kept folders lie inside the copy, and are saved as any others are. What else the job makes or changes there
is saved once, when the job ends, and is never restored: each attempt starts from the folder as it was sent.
"""

import os
from collections.abc import Collection, Mapping

from sublet.contracts.leases import Launch
from sublet.contracts.snapshots import CHANGES_FOLDER, Entry
from sublet.errors import SubletError
from sublet.files import download, ignore_rules
from sublet.files.manifests import Folders
from sublet.files.relative_paths import ancestors, is_under, joined, last_name
from sublet_executor.core.settling import Choice, Found
from sublet_executor.saver import listing, places
from sublet_executor.saver.kept_folder import KeptFolder
from sublet_executor.saver.protocol import Place

# Folders that installers and build tools make. Many mark their caches with the tag.
_INSTALLED, _CACHE_TAG = ("node_modules", ".eggs"), "CACHEDIR.TAG"


def kept_paths(launch: Launch) -> dict[str, str]:
    """Each kept folder's path within the copy, by its name."""
    start = (launch.sync and launch.sync.within(launch.cwd)) or ""
    return {name: joined(start, name) for name in launch.keep}


def kept_places(copy: Place, launch: Launch) -> list[Place]:
    """Make the job's working folder and its kept folders, which may have been left out of what was sent."""
    start, kept = (launch.sync and launch.sync.within(launch.cwd)) or "", kept_paths(launch)
    for path in (start, *kept.values()):
        os.close(places.open_path(f"{copy.folder}/{path}", make=True))
    return [Place(name, f"{copy.folder}/{path}", f"{copy.seen_as}/{path}") for name, path in kept.items()]


def divided(sent: Mapping[str, Entry], launch: Launch) -> Folders:
    """What was sent, by the kept folder in which it lies. The rest is under `CHANGES_FOLDER`."""
    kept = kept_paths(launch)
    roots, made = set(kept.values()), {above for it in kept.values() for above in (it, *ancestors(it))}
    if file := next((it for it in made if it in sent and sent[it].kind == "file"), None):
        raise SubletError(f"cannot keep {file}, which is a file; give --keep a folder")
    folders = {
        name: {path.removeprefix(f"{root}/"): it for path, it in sent.items() if path.startswith(f"{root}/")}
        for name, root in kept.items()
    }
    rest = {path: it for path, it in sent.items() if not (path in made or is_under(path, roots))}
    return folders | {CHANGES_FOLDER: rest}


def changes_in(copy: KeptFolder, sent: Mapping[str, Entry], kept: Collection[str]) -> Choice:
    """What the job has made or changed, outside its kept folders and what tools have made for themselves."""

    def is_no_result(path: str, names: Collection[str]) -> bool:
        name = last_name(path)
        is_tools = (
            ignore_rules.is_environment(names) or _CACHE_TAG in names or ignore_rules.is_generated(name)
        )
        return path in kept or is_tools or name in _INSTALLED or name.endswith(".egg-info")

    def is_as_sent(path: str, found: Found) -> bool:
        if (entry := sent.get(path)) is None or (found.kind, found.size) != (entry.kind, entry.size):
            return False
        if found.kind == "link":
            return found.target == entry.target
        return found.mtime_ns == entry.mtime_ns or download.is_same(copy.descriptor, path, entry)

    try:
        found, copy.unreadable = listing.scan(copy.descriptor, copy.place.seen_as, (), {}, is_no_result)
    except SubletError as error:
        raise SubletError(f"{copy.label}: {error}") from None
    copy.settling.listing = found
    take = {
        path: it
        for path, it in found.items()
        # A link like `.venv` may stand for an environment that the node keeps elsewhere.
        if it.kind != "folder"
        and not (it.kind == "link" and it.target.startswith("/"))
        and not is_as_sent(path, it)
    }
    return Choice(take, frozenset())
