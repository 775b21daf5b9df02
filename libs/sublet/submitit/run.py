"""The program that a submitit job runs. It takes the place of submitit's own, which needs a shared, writable folder."""

import os
import pickle
import shutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

import cloudpickle
from submitit import helpers
from submitit.core import logger, utils

from sublet import pickled_calls
from sublet.submitit.environment import SubletJobEnvironment
from sublet.submitit.job import is_recorded, result_name
from sublet.submitit.parameters import INTERVAL_VARIABLE, STDERR_VARIABLE

_SAVED_CALL = "submitit-call.pkl"
_WRITE_ADVICE = (
    'A job on Sublet can write to the folders that it keeps, as with sublet_keep="out", '
    "and to those that the nodes list in guests.writable."
)


class _Stopped(BaseException):
    """Ends the function once its checkpoint is saved."""


class _Checkpoints:
    """Calls the function's `checkpoint` at SIGTERM, at submitit's own signal, and every `interval` seconds.

    The next attempt runs the call that it returned. As under Slurm, only rank 0 does this.
    """

    def __init__(self, call: utils.DelayedSubmission, rank: int, interval: float) -> None:
        self._call, self._rank, self._interval = call, rank, interval
        self._pid, self._signal = os.getpid(), SubletJobEnvironment._usr_sig()
        self._timer: threading.Timer | None = None

    def __enter__(self) -> None:
        if hasattr(self._call.function, "checkpoint"):
            signal.signal(signal.SIGTERM, self._on_signal)
            self._go_on()

    def __exit__(self, *_: object) -> None:
        signal.signal(self._signal, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _go_on(self) -> None:
        signal.signal(self._signal, self._on_signal)
        if self._timer:
            self._timer.cancel()
        if self._interval:
            self._timer = threading.Timer(
                self._interval, signal.pthread_kill, (threading.get_ident(), self._signal)
            )
            self._timer.daemon = True
            self._timer.start()

    def _on_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # a forked helper, such as a pool's worker, inherited this handler
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if self._rank:  # rank 0 may need the others while it saves, so they stay for the grace period
            return
        signal.signal(self._signal, signal.SIG_IGN)
        try:
            if (resumed := self._call._checkpoint_function()) is not None:
                _save(_SAVED_CALL, resumed)
                logger.get_logger().info("Saved a checkpoint")
        except Exception:
            logger.exception("The checkpoint failed, so the last one stands")
        if number == signal.SIGTERM:
            raise _Stopped
        self._go_on()


def _save(name: str, value: object) -> None:
    with pickled_calls.replacing(pickled_calls.checkpoint_file(name)) as file:
        cloudpickle.dump(value, file)


def _adapt_torch_helper() -> None:
    """submitit's helper refuses to run where RANK is set, and picks GPUs by the machine's numbers, not the lease's."""
    original = helpers.TorchDistributedEnvironment.export
    leased = os.environ["CUDA_VISIBLE_DEVICES"].split(",")

    def export(self: Any, set_cuda_visible_devices: bool = True, overwrite: bool = False) -> Any:
        if set_cuda_visible_devices:
            os.environ["CUDA_VISIBLE_DEVICES"] = "".join(leased[self.local_rank : self.local_rank + 1])
        return original(self, set_cuda_visible_devices=False, overwrite=True)

    helpers.TorchDistributedEnvironment.export = export  # type: ignore[method-assign]


def _copy_to_folder(paths: utils.JobPaths, token: str) -> None:
    """Where submitit's folder is shared and writable, the result is there even if the submitter never asks for it."""
    with suppress(OSError):
        if is_recorded(paths, token):
            source = pickled_calls.checkpoint_file(result_name(paths.task_id))
            with open(source, "rb") as result, pickled_calls.replacing(paths.result_pickle) as copy:
                shutil.copyfileobj(result, copy)


def main(token: str) -> int:
    if os.environ.pop(STDERR_VARIABLE, None):
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    env, saved = SubletJobEnvironment(), pickled_calls.checkpoint_file(_SAVED_CALL)
    paths, rank = env.paths, env.global_rank
    logger.get_logger().info(f"Starting with {env}")
    submitted, _ = pickled_calls.receive(int(env.array_task_id or 0))
    _adapt_torch_helper()
    try:
        call = pickle.loads(saved.read_bytes() if saved.exists() else submitted)
        del submitted
        with _Checkpoints(call, rank, float(os.environ.pop(INTERVAL_VARIABLE, 0))):
            value = call.result()
        _save(result_name(rank), ("success", value))
    except _Stopped:
        return 128 + signal.SIGTERM
    except (Exception, SystemExit) as error:
        if pickled_calls.could_not_write(error):
            error.add_note(_WRITE_ADVICE)
        traceback.print_exc()
        _save(result_name(rank), ("error", traceback.format_exc()))
        return 1
    _copy_to_folder(paths, token)
    logger.get_logger().info("Job completed successfully")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
