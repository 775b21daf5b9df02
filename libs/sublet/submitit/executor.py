"""Submits submitit's calls: one as a job, and several as an array."""

import os
import shlex
import shutil
from pathlib import Path
from typing import Any, cast

from submitit.core import core, utils

from sublet.errors import JobRejected
from sublet.submitit.job import SubletJob, shared_client


class _AnyName(set[str]):
    """Accepts every `sublet_` parameter, which the executor then checks, and lists none.

    `AutoExecutor` gives a name with no prefix, like `time` or `mem`, to the last plugin that lists it.
    So a list would take those parameters away from Slurm.
    """

    def __contains__(self, name: object) -> bool:
        return True


class SubletExecutor(core.Executor):
    """Runs submitit's jobs on lent GPUs. `python` is the jobs' interpreter, by default as in `sublet.Executor`.

    `max_num_timeout` and `max_pickle_size_gb` are as in submitit's own executors.
    """

    job_class = SubletJob

    def __init__(
        self,
        folder: str | Path,
        max_num_timeout: int = 3,
        max_pickle_size_gb: float = 1.0,
        python: str | None = None,
    ) -> None:
        super().__init__(folder)
        self.max_num_timeout = max_num_timeout
        self.max_pickle_size_gb = max_pickle_size_gb
        self.python = python

    @classmethod
    def affinity(cls) -> int:
        """`AutoExecutor` with no `cluster` takes the highest. Slurm has 2, and below 0 is never taken."""
        return 3 if os.environ.get("SUBLET_SUBMITIT") == "1" else -1

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        return _AnyName()

    def _internal_update_parameters(self, **parameters: Any) -> None:
        from sublet.submitit.parameters import check_names

        check_names(parameters)
        self.parameters.update(parameters)

    def _internal_process_submissions(
        self, delayed_submissions: list[utils.DelayedSubmission]
    ) -> list[core.Job[Any]]:
        from sublet import pickled_calls
        from sublet.jobspec.job_options import JobOptions, build
        from sublet.submitit.parameters import options_of, task_count

        calls, token = self._pickled(delayed_submissions), os.urandom(8).hex()
        command = [
            pickled_calls.interpreter(self.python, self.parameters),
            "-m",
            "sublet.submitit.run",
            token,
        ]
        resumable = any(hasattr(it.function, "checkpoint") for it in delayed_submissions)
        top = utils.JobPaths.get_first_id_independent_folder(self.folder)
        top.mkdir(parents=True, exist_ok=True)
        try:
            options = options_of(self.parameters, len(calls), self.max_num_timeout if resumable else 0)
            cwd = build(command, cast(JobOptions, options)).cwd or "/"
            sent = pickled_calls.send(calls, b"", top / f"calls-{token}", cwd)
            options["env"] |= sent.env | {"SUBMITIT_EXECUTOR": "sublet", "SUBMITIT_FOLDER": str(self.folder)}
            job_id = shared_client().submit(command, **options)
        except JobRejected as error:
            shutil.rmtree(top / f"calls-{token}", ignore_errors=True)
            raise utils.FailedSubmissionError(str(error)) from None
        ids = [f"{job_id}_{index}" for index in range(len(calls))] if len(calls) > 1 else [job_id]
        jobs = [SubletJob[Any](self.folder, it, range(task_count(self.parameters))) for it in ids]
        try:
            _record(jobs, calls, sent.files, command)
        except BaseException:
            shared_client().cancel(job_id, reason="its submitter could not write submitit's files")
            raise
        return list(jobs)

    def _pickled(self, submissions: list[utils.DelayedSubmission]) -> list[bytes]:
        from sublet import pickled_calls

        calls, size = [], 0
        for submission in submissions:
            calls.append(pickled_calls.dumps(submission))
            if (size := size + len(calls[-1])) > self.max_pickle_size_gb * 2**30:
                raise utils.FailedSubmissionError(
                    f"the functions and their arguments are over {self.max_pickle_size_gb:g} GiB when pickled; "
                    "pass large data by a file's name, or give AutoExecutor a higher sublet_max_pickle_size_gb"
                )
        return calls


def _record(jobs: list[SubletJob[Any]], calls: list[bytes], files: list[Path], command: list[str]) -> None:
    """Write the files that submitit keeps for each job. The submission file is last, and marks them as this job's.

    A new cluster numbers its jobs from 1 again, so the folder may hold an earlier job's files. Those are renamed.
    """
    for number, job in enumerate(jobs):
        job.paths.folder.mkdir(parents=True, exist_ok=True)
        tasks = [job.task(rank).paths for rank in range(job.num_tasks)]
        outputs = [path for it in tasks for path in (it.result_pickle, it.stdout, it.stderr)]
        for path in filter(
            os.path.lexists, [job.paths.submission_file, job.paths.submitted_pickle, *outputs]
        ):
            path.rename(f"{path}.before-{command[-1]}")
        if files:
            job.paths.submitted_pickle.symlink_to(os.path.relpath(files[number], job.paths.folder))
        else:
            job.paths.submitted_pickle.write_bytes(calls[number])
    for path in {job.paths.submission_file for job in jobs}:
        path.write_text(f"# Submitted to Sublet:\n# {shlex.join(command)}\n")
