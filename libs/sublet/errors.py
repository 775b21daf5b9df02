"""Errors meant for people: each message says what was wrong and what to do."""


class SubletError(Exception):
    """The base of every error that Sublet raises on purpose."""


class Unreachable(SubletError):
    """The cluster did not answer. A request that was already sent may still take effect."""


class JobNotFound(SubletError):
    """No job of the caller's has this id."""


class JobRejected(SubletError):
    """The submission is malformed, or asks for GPUs that the fleet does not have."""


class WorkerFailed(SubletError):
    """A task's worker could not start, or died during the task. The message ends with its stderr."""


class ClaimError(SubletError):
    """A strict claim did not get its GPUs back."""
