"""Notes and errors on standard error, for every program that a person runs."""

import io
import os
import re
import sys
from collections.abc import Callable

import msgspec

from sublet.errors import SubletError

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def wants_json(flag: bool) -> bool:
    return flag or os.environ.get("SUBLET_JSON", "").lower() in ("1", "true", "yes")


def escape_controls(text: str) -> str:
    """Escape the control characters in untrusted text, so that a terminal shows them and does not act on them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def note(text: str) -> None:
    print(f"sublet: {escape_controls(text)}", file=sys.stderr, flush=True)


def fail(text: str, as_json: bool) -> None:
    if as_json:
        print(msgspec.json.encode({"error": text.encode(errors="replace").decode()}).decode())
    else:
        for line in text.splitlines():
            note(line)


def exit_code_of(command: Callable[[], int | None], as_json: bool) -> int:
    """Run a command, and return its exit code. This is the one place where its errors become messages."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":  # names may not be ASCII
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        code = command()
        sys.stdout.flush()
    except SubletError as error:
        fail(str(error), as_json)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `sublet logs 1 | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code or 0


class StatusLine:
    """One line on standard error that is rewritten on a terminal. A file gets a line when more than numbers change."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._shown = ""

    def set(self, text: str) -> None:
        if self._live:
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(
                f"\r\x1b[K{f'sublet: {escape_controls(text)}'[: width - 1]}",
                end="",
                file=sys.stderr,
                flush=True,
            )
        elif _without_numbers(text) != _without_numbers(self._shown):
            note(text)
        self._shown = text

    def clear(self) -> None:
        if self._live and self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._shown = ""


def _without_numbers(text: str) -> str:
    return re.sub(r"(\d[\d.]*(ms|[dhms])?)+", "#", text)
