"""Parses and formats durations and sizes."""

import re

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = _NUMBER + r"\s*(ns|us|µs|ms|s|m|h|d)\s*"
MAX_SECONDS = 10 * 365 * 86400
_MAX_BYTES = 2**60


def parse_duration(value: str | float) -> float:
    """Seconds in `90s`, `1m30s`, `2d`, `1:30:00`, `2-12:00:00`, or a bare number of seconds."""
    text = str(value).strip().lower()
    if isinstance(value, float) and value >= 0:
        seconds = value
    elif re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif re.fullmatch(f"(?:{_DURATION_PART})+", text):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, text))
    elif clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        seconds = sum(float(n or 0) * _SECONDS[unit] for n, unit in zip(clock.groups(), "dhms", strict=True))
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
