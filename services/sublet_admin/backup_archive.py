"""Writing and reading a backup's file, which is a series of gzip members. Every call blocks.

Each blob is a member of its own, so that one which would not shrink is stored as it is.
"""

import errno
import gzip
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from sublet.contracts.backup import BackupLine, BackupStart, SavedBlob, SavedPolicyRecord
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.stored import check_version, decode_stored
from sublet.errors import SubletError
from sublet.files import blobs, folder_tree
from sublet.host import paths

# The longest line has every node's record. One that is longer is cut, and so fails to decode.
_LINE_BYTES = 2**27
_SAMPLES, _SAMPLE_BYTES = 8, 2**12
# Models' weights shrink a little, which is not worth the time.
_WORTHWHILE_RATIO = 0.6


def _would_shrink(data: bytes) -> bool:
    step = max(len(data) // _SAMPLES, _SAMPLE_BYTES)
    sample = b"".join(data[at : at + _SAMPLE_BYTES] for at in range(0, len(data), step))
    return len(zlib.compress(sample, 1)) < _WORTHWHILE_RATIO * len(sample)


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def add_lines(self, lines: Iterable[BackupLine]) -> None:
        self._add_member((encode(line) + b"\n" for line in lines), level=3)

    def add_blob(self, line: SavedBlob, data: bytes) -> None:
        self._add_member((encode(line) + b"\n", data), level=1 if _would_shrink(data) else 0)

    def _add_member(self, parts: Iterable[bytes], level: int) -> None:
        packer = zlib.compressobj(level, wbits=16 + zlib.MAX_WBITS)
        self._file.writelines(map(packer.compress, parts))
        self._file.write(packer.flush())


@contextmanager
def creating(path: Path) -> Iterator[Writer]:
    """The file gets its name only once it is whole."""
    try:
        with _draft_of(path) as descriptor, open(descriptor, "wb", closefd=False) as file:
            yield Writer(file)
            file.flush()
            os.fsync(descriptor)
        paths.sync_folder(path.parent)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "; free some, name a file on another disk, or give --no-files" if is_full else ""
        raise SubletError(f"cannot write {path}: {error.strerror}{fix}") from None


@contextmanager
def _draft_of(path: Path) -> Iterator[int]:
    """A backup can be as large as the store, so its draft has no name, and a writer that is killed leaves nothing."""
    with ExitStack() as stack:
        folder = stack.enter_context(folder_tree.closing(os.open(path.parent, os.O_PATH)))
        try:
            descriptor = os.open(path.parent, os.O_WRONLY | os.O_TMPFILE, 0o600)
            give_name = partial(os.link, f"/proc/self/fd/{descriptor}", path.name, dst_dir_fd=folder)
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:  # as on NFS
                raise
            draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.partial")
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            stack.callback(draft.unlink, missing_ok=True)
            give_name = partial(os.replace, draft, path)
        yield stack.enter_context(folder_tree.closing(descriptor))
        give_name()


def read(path: Path) -> Iterator[tuple[BackupLine, bytes]]:
    """Each line, with the bytes that follow it if it is a blob's. Those have been checked against the blob's name."""
    try:
        with gzip.open(path) as file:
            while text := file.readline(_LINE_BYTES):
                line: BackupLine = decode_stored(text.rstrip(), BackupLine, str(path))
                data = b""
                if isinstance(line, SavedPolicyRecord):
                    check_version(encode(line.record), type(line.record), str(path))
                elif isinstance(line, BackupStart) and line.made_at is None:
                    line = replace(line, made_at=file.mtime or None)
                elif isinstance(line, SavedBlob):
                    data = file.read(blobs.size_of(line.blob))
                    if blobs.name_of(data) != line.blob:
                        raise gzip.BadGzipFile(f"blob {line.blob[:12]} is damaged")
                yield line, data
    except (OSError, EOFError, zlib.error, *DECODE_ERRORS) as error:
        raise SubletError(f"{path} is not a whole backup ({error}); nothing was restored") from None
