"""Encoding and decoding manifests, and joining those of a snapshot's nodes.

A manifest is JSON, compressed with zlib. It is written by `json`, which can carry file names that are not UTF-8.
"""

import json
import zlib
from collections.abc import Iterator, Sequence

import msgspec

from sublet.contracts.snapshots import BLOB_BYTES, CHECKPOINT_FOLDER, Entry, Manifest
from sublet.contracts.stored import NewerRecord
from sublet.errors import SubletError
from sublet.files import blobs
from sublet.units import format_size

Folders = dict[str, dict[str, Entry]]

_MAX_JSON_BYTES = 2**26


def over_the_limit(limit_bytes: int) -> str:
    return f"it is over the limit of {format_size(limit_bytes)} (checkpoints.max_size)"


def encode(folders: Folders) -> bytes:
    manifest = Manifest({name: entries for name, entries in folders.items() if entries})
    text = json.dumps(msgspec.to_builtins(manifest), sort_keys=True, separators=(",", ":")).encode()
    data = zlib.compress(text, 3)
    if len(data) > BLOB_BYTES or len(text) > _MAX_JSON_BYTES:
        raise SubletError("the list of its files is too long for one snapshot; keep fewer or smaller files")
    return data


def decode(data: bytes) -> Folders:
    """Decode a manifest, and check that no name in it leads out of its folder. Raises `Damaged` or `NewerRecord`."""
    try:
        found = json.loads(zlib.decompressobj().decompress(data, _MAX_JSON_BYTES))
        if isinstance(found, dict) and (version := found.get("v")) != 1:
            raise NewerRecord("a list of saved files", f"it has version {version!a:.20}")
        folders = msgspec.convert(found, Manifest).folders
    except (zlib.error, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise blobs.Damaged(f"the list of its files cannot be read ({str(error)[:100]})") from None
    for name, entries in folders.items():
        for path, entry in entries.items():
            whole = path if name == CHECKPOINT_FOLDER else f"{name}/{path}"
            if "\0" in whole + entry.target or {"", ".", ".."}.intersection(whole.split("/")):
                raise blobs.Damaged(f"the list of its files holds the name {whole[:60]!a}")
            if not _is_sound(entry):
                raise blobs.Damaged(f"the list of its files is wrong about {whole[:60]!a}")
    return folders


def _is_sound(entry: Entry) -> bool:
    sizes = list(map(blobs.size_of, entry.blobs))
    if entry.digest:
        return len(sizes) == 1 and entry.offset + entry.size <= sizes[0] <= BLOB_BYTES
    fits = (sum(sizes), 0) == (entry.size, entry.offset) and max(sizes, default=0) <= BLOB_BYTES
    return fits and bool(entry.target) == (entry.kind == "link")


def entries_of(folders: Folders) -> Iterator[Entry]:
    return (entry for entries in folders.values() for entry in entries.values())


def blobs_of(folders: Folders) -> set[str]:
    return {blob for entry in entries_of(folders) for blob in entry.blobs}


def joined(parts: Sequence[Folders]) -> Folders:
    """All the files of these manifests. Where several have one path, the first wins."""
    folders: Folders = {}
    for part in reversed(parts):
        for name, entries in part.items():
            folders.setdefault(name, {}).update(entries)
    return folders
