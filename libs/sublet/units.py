"""Parses and formats durations and sizes."""

import re

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = _NUMBER + r"\s*(ns|us|µs|ms|s|m|h|d)\s*"
_WITH_DAYS = r"(\d+)-(\d+)(?::([0-5]?\d)(?::([0-5]?\d))?)?"
_WITHOUT_DAYS = r"()(\d+):([0-5]\d):([0-5]\d)"
MAX_SECONDS = 10 * 365 * 86400
_MAX_BYTES = 2**60


def parse_duration(value: str | float) -> float:
    """Seconds in `90s`, `1m30s`, `2d`, `1:30:00`, Slurm's `1-12`, `1-12:30` and `1-12:30:00`, or a bare number."""
    text = str(value).strip().lower()
    if isinstance(value, float) and value >= 0:
        seconds = value
    elif re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif re.fullmatch(f"(?:{_DURATION_PART})+", text):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, text))
    elif clock := re.fullmatch(_WITH_DAYS, text) or re.fullmatch(_WITHOUT_DAYS, text):
        seconds = sum(float(n or 0) * _SECONDS[unit] for n, unit in zip(clock.groups(), "dhms", strict=True))
    elif pair := re.fullmatch(r"(\d+):([0-5]\d)", text):
        large, small = pair.groups()
        raise ValueError(
            f"{text} could mean two things; write {large}m{small}s, as Slurm reads it, or {large}h{small}m"
        )
    else:
        raise ValueError(f"{value!r} is not a duration; write it like 90s, 5m, 1h30m, 7d or 1:30:00")
    if seconds > MAX_SECONDS:
        raise ValueError(f"{value!r} is over ten years; write it like 90s, 5m or 1h30m")
    return seconds


def parse_size(value: str | int) -> int:
    """Bytes in `512MiB`, `16G` (binary, as in Slurm), `16GB` (decimal), or a bare number of bytes."""
    found = re.fullmatch(_NUMBER + r"\s*(?:([kmgt])(i?)(b?)|b?)", str(value).strip().lower())
    if not found:
        raise ValueError(f"{value!r} is not a size; write it like 512MiB or 16GiB")
    number, prefix, binary, suffix = found.groups()
    base = 1000 if suffix and not binary else 1024
    size = float(number) * base ** ("kmgt".index(prefix) + 1 if prefix else 0)
    if size > _MAX_BYTES:
        raise ValueError(f"{value!r} is too large; write it like 512MiB or 16GiB")
    return int(size)


def parse_written_duration(value: str | float) -> float:
    """Like `parse_duration`, but text must have a unit, since people mean different ones by a bare number."""
    if number := _bare_number(value):
        raise ValueError(
            f"{number} has no unit; write {number}m for minutes, as Slurm reads it, or {number}s for seconds"
        )
    return parse_duration(value)


def parse_written_size(value: str | int) -> int:
    """Like `parse_size`, for memory. Text must have a unit, and so must a number that is too small to be bytes."""
    if number := _bare_number(str(value) if isinstance(value, int | float) and value < 2**20 else value):
        raise ValueError(
            f"{number} has no unit; write {number}GiB, or {number}MiB as Slurm reads it, or {number}B for bytes"
        )
    return parse_size(value)


def _bare_number(value: object) -> str | None:
    """The text, if it is only a number. Zero needs no unit."""
    text = value.strip() if isinstance(value, str) else ""
    return text if re.fullmatch(_NUMBER, text) and float(text) else None


def format_duration(seconds: float) -> str:
    """Write a duration like `3m10s`: in its two largest units, or to one decimal place under ten seconds."""
    if seconds < 0.9995:
        milliseconds = max(seconds, 0) * 1000
        return f"{milliseconds:.1f}ms" if milliseconds < 10 else f"{milliseconds:.0f}ms"
    if seconds < 10:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    whole = round(seconds)
    for large, small in (("d", "h"), ("h", "m"), ("m", "s")):
        count, rest = divmod(whole, int(_SECONDS[large]))
        if count:
            rest //= int(_SECONDS[small])
            return f"{count}{large}" + (f"{rest}{small}" if rest else "")
    return f"{whole}s"


def format_size(size: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 2**power:
            return f"{size / 2**power:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size} B"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
