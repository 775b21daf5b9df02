"""The errors that futures raise. A handler that was written for `ProcessPoolExecutor` catches them too."""

from concurrent.futures.process import BrokenProcessPool

from sublet import errors


class WorkerFailed(errors.WorkerFailed, BrokenProcessPool):
    """Unlike a process pool, the executor takes further tasks, unless its initializer has failed."""


class TaskExited(SystemExit, errors.WorkerFailed):
    """The task called `sys.exit`. It is an `Exception` too, since libraries' callbacks expect no other kind."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a task raised: its traceback on the worker, as text."""
