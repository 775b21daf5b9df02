"""A progress bar, as text."""

_COLUMNS = 20


def bar(done: int, total: int) -> str:
    return f"[{'#' * (_COLUMNS * done // max(total, 1)):.<{_COLUMNS}}]"
