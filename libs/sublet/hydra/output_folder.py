"""A run's output folder on the submitter's machine. Fetching into it replaces no file."""

import logging
import os
from pathlib import Path

from sublet import pickled_calls
from sublet.client.sync import Client
from sublet.contracts.jobs import Job
from sublet.errors import SubletError

log = logging.getLogger(__name__)


class OutputFolder:
    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._at_launch = self._listing()

    def _listing(self) -> dict[Path, int]:
        return {it: it.lstat().st_mtime_ns for it in self._path.rglob("*")}

    def fetch(self, client: Client, job: Job) -> None:
        """Fetch what the job saved of this folder. Raises `SubletError` or `OSError`."""
        if job.sync:
            pickled_calls.bring_back(client, job.id, log.warning)
        if job.sync or not (job.snapshot and job.keep):
            return
        top = job.cwd or "/"
        try:
            client.get(job.id, os.path.relpath(self._path, top), to=top)
        except SubletError as error:
            if not (listing := self._listing()) or job.state != "succeeded":
                raise
            if listing != self._at_launch:  # a run wrote here itself, or else the user did
                log.warning(f"{self._path} is left as it is. For job {job.id}, sublet get says: {error}")
                return
            aside = self._path.rename(f"{self._path}.before-job-{job.id}")
            log.warning(f"Moved the files of an earlier run to {aside}")
            client.get(job.id, os.path.relpath(self._path, top), to=top)
