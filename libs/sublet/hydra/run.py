"""The program that each job of a Hydra sweep runs."""

import os
import pickle
import sys
import traceback
from typing import Any

import cloudpickle
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.resolvers import oc

from sublet import pickled_calls
from sublet.errors import SubletError
from sublet.hydra import protocol

_WRITE_ADVICE = (
    "A run on Sublet can write to its output folder, which hydra.job.chdir=true makes its working folder, "
    "and to the folders that the nodes list in guests.writable."
)


def _variable(name: str, *default: Any) -> str | None:
    """${oc.env:NAME} means what it meant in the submitter's shell, unless hydra.job.env_set sets it."""
    value = os.environ.get(protocol.SHELL_PREFIX + name)
    return oc.env(name, *default) if value is None else value


def _move_here(run: DictConfig) -> None:
    """The job may run in a copy of the working folder, at another path."""
    with flag_override(run.hydra, "readonly", False):
        run.hydra.sweep.dir = pickled_calls.in_this_job(run.hydra.sweep.dir)
        run.hydra.runtime.cwd = pickled_calls.in_this_job(run.hydra.runtime.cwd)


def _check_output_folder(run: DictConfig) -> None:
    """The launcher made the folder. If it is missing, this is a sandbox's own /tmp, where files would be lost."""
    if not os.access(folder := protocol.output_folder(run), os.W_OK):
        sys.exit(
            f"sublet: this job cannot write to {folder}; Sublet brings outputs back if hydra.sweep.dir is inside "
            "the working folder and each run has a hydra.sweep.subdir of its own, and otherwise the nodes must "
            "share the folder and list it in guests.writable"
        )


def _sendable(error: Exception) -> Exception:
    """The exception with its traceback as a note, or another in its place if pickling cannot rebuild it."""
    if pickled_calls.could_not_write(error):
        error.add_note(_WRITE_ADVICE)
    text = "".join(traceback.format_exception(error)).rstrip()
    print(text, file=sys.stderr)
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = SubletError(f"{type(error).__name__}: {error}")
    error.add_note(f"\nIn job {os.environ['SUBLET_JOB_ID']}:\n{text}")
    return error


def main() -> int:
    call, shared = pickled_calls.receive(int(os.environ["SUBLET_TASK_ID"]) - 1)
    context, function, singletons = pickle.loads(shared)
    Singleton.set_state(singletons)
    setup_globals()
    run = pickle.loads(call)
    for name in run.hydra.job.env_set:
        os.environ.pop(protocol.SHELL_PREFIX + name, None)
    OmegaConf.register_new_resolver("oc.env", _variable, replace=True)
    _move_here(run)
    _check_output_folder(run)
    returned: JobReturn = run_job(function, run, "hydra.sweep.dir", "hydra.sweep.subdir", context)
    if returned.status == JobStatus.FAILED:
        returned.return_value = _sendable(returned._return_value)
        if "RANK" in os.environ:  # the other ranks may be waiting for this one
            return 1
    if os.environ.get("RANK", "0") == "0":
        with pickled_calls.replacing(pickled_calls.checkpoint_file(protocol.RESULT)) as file:
            cloudpickle.dump(protocol.Ended(returned, any(protocol.output_folder(run).glob("*"))), file)
    # Only a job that exits with 0 has all of its files saved, and a failed run's log is wanted too.
    return 0


if __name__ == "__main__":
    sys.exit(main())
