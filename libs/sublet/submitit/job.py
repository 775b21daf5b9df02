"""A submitit job's state, result and logs, which come from the cluster. A job holds no connection, so it can be pickled."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from submitit.core import core, logger, utils

import sublet
from sublet.errors import JobNotFound, SubletError, Unreachable

_R = TypeVar("_R")

# submitit takes a state that it does not know for a finished one, so these are Slurm's names.
_STATES = {
    "queued": "PENDING",
    "running": "RUNNING",
    "succeeded": "COMPLETED",
    "cancelled": "CANCELLED",
    "expired": "TIMEOUT",
}
_UNFINISHED = ("PENDING", "RUNNING", "UNKNOWN")
_NOT_FOUND = {"State": "NOT_FOUND", "Reason": "this cluster has no record of it"}
_ASK_AGAIN_SECONDS = 1.0
_STDERR_CHARACTERS = 8000
_CANCEL = "import sys, sublet; sublet.Client().cancel(sys.argv[1])"


@cache
def _client_of(pid: int) -> "sublet.Client":
    return sublet.Client()


def shared_client() -> "sublet.Client":
    return _client_of(os.getpid())


def result_name(rank: int) -> str:
    return f"submitit-result-{rank}.pkl"


def is_recorded(paths: utils.JobPaths, token: str) -> bool:
    """Whether the files at these paths belong to the submission with this token."""
    return paths.submission_file.read_text().split()[-1:] == [token]


class _Watcher(core.InfoWatcher):
    """Asks about a job at most once a second, and never again once it has finished."""

    def __init__(self) -> None:
        super().__init__()
        self._asked_at: dict[str, float] = {}
        self._last_warning = ""

    def register_job(self, job_id: str) -> None:
        self._info_dict.pop(job_id, None)

    def update(self) -> None:
        self._asked_at.clear()

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        return self.get_info(job_id, mode)["State"]

    def get_info(self, job_id: str, mode: str = "standard") -> dict[str, str]:
        info = self._info_dict.get(job_id, {"State": "UNKNOWN"})
        recent = time.monotonic() - self._asked_at.get(job_id, float("-inf")) < _ASK_AGAIN_SECONDS
        if mode == "cache" or info["State"] not in _UNFINISHED or (recent and mode != "force"):
            return info
        try:
            job = shared_client().job(job_id)
        except JobNotFound:
            info = _NOT_FOUND
        except Unreachable as error:
            info = {"State": "UNKNOWN", "Reason": str(error)}
        else:
            info = {
                "JobID": job.id,
                "State": _STATES.get(job.state, "FAILED"),
                "Reason": job.reason,
                "NodeList": ",".join(it.node for attempt in job.attempts[-1:] for it in attempt.leases),
                "Sync": job.sync.folder if job.sync else "",
                "Token": job.command[-1] if job.command else "",
            }
        self._info_dict[job_id], self._asked_at[job_id] = info, time.monotonic()
        return info

    def warn_once(self, problem: str) -> None:
        if problem != self._last_warning:
            self._last_warning = problem
            logger.warning(f"Waiting for Sublet: {problem}")


class SubletJob(core.Job[_R]):
    """A job on Sublet. `SubletJob(folder, job_id)` finds one that another program submitted."""

    watcher: _Watcher = _Watcher()
    _results_timeout_s = 0
    _collected = False

    def get_info(self, mode: str = "force") -> dict[str, str]:
        info = dict(self.watcher.get_info(self.job_id, mode))
        # With no submission file, the folder is a new one, and the id is all that is known.
        with suppress(FileNotFoundError):
            if "Token" in info and not is_recorded(self.paths, info.pop("Token")):
                return dict(_NOT_FOUND)
        return info

    @property
    def state(self) -> str:
        return self.get_info("standard")["State"]

    def done(self, force_check: bool = False) -> bool:
        """Whether the job has finished. If so, its result and its logs are in the folder when this returns."""
        if self._sub_jobs:
            return all(it.done(force_check) for it in self._sub_jobs)
        info = self.get_info("force" if force_check else "standard")
        if info["State"] == "UNKNOWN" and not self.paths.result_pickle.exists():
            self.watcher.warn_once(info["Reason"])
            return False
        if info["State"] in ("PENDING", "RUNNING"):
            return False
        if not self._collected and "JobID" in info:
            try:
                with suppress(OSError):  # the result says why it cannot be written
                    self._write_logs()
                self._fetch_result()
                if info["Sync"] and not self.task_id:
                    self._bring_back()
            except Unreachable as error:
                self.watcher.warn_once(str(error))
                return self.paths.result_pickle.exists()
            self._collected = True
        return True

    def wait(self) -> None:
        if not self.done():
            with suppress(Unreachable, JobNotFound):
                shared_client().wait(self.job_id)
            self.get_info()
        super().wait()

    def cancel(self, check: bool = True) -> None:
        with suppress(*(() if check else (SubletError,))):
            if self.get_info()["State"] in _UNFINISHED:
                shared_client().cancel(self.job_id)
                self.get_info()

    def __del__(self) -> None:
        # This may run as the interpreter exits, when the client's thread has stopped.
        if self._cancel_at_deletion and self.get_info("cache")["State"] in _UNFINISHED:
            subprocess.call([sys.executable, "-P", "-c", _CANCEL, self.job_id])

    def _get_logs_string(self, name: str) -> str | None:
        if not self._collected and "JobID" in self.get_info("standard"):
            with suppress(Unreachable):
                self._write_logs()
        return super()._get_logs_string(name)

    def _get_outcome_and_result(self) -> tuple[str, Any]:
        info = self.get_info("standard")
        problem = self._fetch_result() if "JobID" in info else ""
        if self.paths.result_pickle.exists():
            return super()._get_outcome_and_result()
        lines = [
            f"Job {self.job_id} (task {self.task_id}) gave no result. It is {info['State']}: {info['Reason']}"
        ]
        if info["State"] == "COMPLETED":
            lines.append(problem)
        if stderr := (self.stderr() or "").rstrip():
            lines += [f"Its stderr (see: sublet logs {self.job_id}):", stderr[-_STDERR_CHARACTERS:]]
        raise utils.UncompletedJobError("\n".join(lines))

    def _fetch_result(self) -> str:
        """Put the result in the folder, unless the job itself could. Returns why there is none."""
        from sublet import pickled_calls

        try:
            if not (path := self.paths.result_pickle).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                client = shared_client()
                pickled_calls.fetch(client, client.job(self.job_id), result_name(self.task_id or 0), path)
        except Unreachable:
            raise
        except (SubletError, OSError) as error:
            return f"Its result could not be fetched: {error}"
        return ""

    def _bring_back(self) -> None:
        from sublet import pickled_calls

        try:
            pickled_calls.bring_back(shared_client(), self.job_id, logger.warning)
        except Unreachable:
            raise
        except SubletError as error:
            logger.warning(str(error))

    def _write_logs(self) -> None:
        """All ranks share one log, which goes to task 0. Sublet's own lines go with stdout, as submitit's do."""
        from sublet import pickled_calls

        if self.task_id:
            return
        with suppress(JobNotFound):
            chunks = list(shared_client().logs(self.job_id))
            for path, is_stderr in ((self.paths.stdout, False), (self.paths.stderr, True)):
                data = "".join(it.text for it in chunks if (it.stream == "stderr") == is_stderr).encode()
                # The cluster drops old output, which must not shorten a copy that was made before.
                if chunks and (not path.exists() or path.stat().st_size < len(data)):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with pickled_calls.replacing(path) as file:
                        file.write(data)
