"""Keeps the local files that a job's results replace. Every call blocks."""

import os
from contextlib import suppress

from sublet.files import folder_tree

_NAME = ".sublet-set-aside"


class SetAside:
    """A folder beneath `top`, which is made when the first file is moved into it."""

    def __init__(self, top: int, job_id: str) -> None:
        self._top, self._job_id = top, job_id
        self._folder: str | None = None

    def path_in(self, top: str) -> str | None:
        """Where the files are now, if any was moved."""
        return self._folder and os.path.join(top, self._folder)

    def take(self, path: str) -> None:
        top = self._top
        if not self._folder:
            self._folder = f"{_NAME}/before-job-{self._job_id}-{os.urandom(4).hex()}"
            with suppress(FileExistsError):
                os.mkdir(_NAME, 0o700, dir_fd=top)
            # What git ignored where it lay must not now be committed.
            with (
                suppress(FileExistsError),
                folder_tree.parent_of(top, f"{_NAME}/.gitignore") as (inside, name),
                open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=inside), "w") as file,
            ):
                file.write("*\n")
        with (
            folder_tree.parent_of(top, path) as (source, name),
            folder_tree.parent_of(top, f"{self._folder}/{path}", make=True) as (target, _),
        ):
            os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
