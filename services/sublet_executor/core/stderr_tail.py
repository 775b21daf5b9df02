"""The last lines of a guest's standard error, as a terminal would have left them."""

import re

from sublet.contracts.lease_usage import MAX_STDERR_TAIL_CHARACTERS
from sublet.contracts.leases import LeaseEnded

# How much of the stream's end is kept to make the lines from.
KEPT_BYTES = 2**14
_LINES = 10
_CONTROL_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def of(outcome: LeaseEnded, data: bytes) -> str | None:
    """The lines to send with an outcome, given the stream's end. Only a failure has any."""
    if outcome.status != "failed" and outcome.reason not in ("time_limit", "lease_cap", "quarantined"):
        return None
    text = _CONTROL_SEQUENCE.sub("", data.decode(errors="replace"))
    # A progress bar draws its line again after each carriage return.
    lines = (it.rstrip().rpartition("\r")[2] for it in text.split("\n"))
    tail = "\n".join([it for it in lines if it][-_LINES:])
    if len(tail) > MAX_STDERR_TAIL_CHARACTERS:
        return "..." + tail[3 - MAX_STDERR_TAIL_CHARACTERS :]
    return tail
