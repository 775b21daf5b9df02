"""`sublet claim`: take the GPUs back, then replace this process with the owner's command."""

import sys

from sublet.errors import ClaimError
from sublet.host import processes
from sublet.owner.claim import DEFAULT_TIMEOUT_SECONDS, claim
from sublet.units import parse_duration

# The exit code that `env` and `timeout` use when they fail themselves, and never run the command.
EXIT_NOT_RUN = 125


def run(command: list[str], gpus: str | None, timeout: float, strict: bool) -> int:
    """Claim the GPUs and run the command. Returns an exit code only if the command did not run."""
    try:
        held = claim(gpus, timeout=timeout, strict=strict).acquire(across_exec=True)
    except ClaimError as error:
        print(f"sublet: {error}", file=sys.stderr)
        return EXIT_NOT_RUN
    except KeyboardInterrupt:
        return 130
    code = processes.exec_command(command)
    held.release()
    return code


def run_if_plain(arguments: list[str]) -> int | None:
    """Run a well-formed command line. Returns None for help and for mistakes, which the full parser handles."""
    if "--" not in arguments[:-1]:
        return None
    split = arguments.index("--")
    words = [word for argument in arguments[:split] for word in argument.split("=", 1)]
    values: dict[str, str] = {}
    while words:
        flag = words.pop(0)
        if flag in values or flag not in ("--gpu", "--timeout", "--strict"):
            return None
        if flag != "--strict" and (not words or words[0].startswith("-")):
            return None
        values[flag] = "" if flag == "--strict" else words.pop(0)
    try:
        timeout = parse_duration(values["--timeout"]) if "--timeout" in values else DEFAULT_TIMEOUT_SECONDS
    except ValueError:
        return None
    return run(arguments[split + 1 :], values.get("--gpu"), timeout, "--strict" in values)
