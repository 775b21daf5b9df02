"""When a message that could not be sent is tried again."""

from sublet.errors import SubletError

GIVE_UP_SECONDS = 3 * 86400
_LONGEST_WAIT_SECONDS = 900


class Undeliverable(SubletError):
    """A message failed in a way that a retry cannot mend."""


def wait_seconds(tries: int) -> float:
    """The wait after so many failed tries. It is 1 s after the first, and doubles."""
    return min(2.0 ** min(tries - 1, 20), _LONGEST_WAIT_SECONDS)


def is_final(error: BaseException, age_seconds: float) -> bool:
    return isinstance(error, Undeliverable) or age_seconds > GIVE_UP_SECONDS
