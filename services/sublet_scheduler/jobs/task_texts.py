"""Checks at admission that every task of an array will have a command and folders that can be stored and run."""

from collections.abc import Iterable, Mapping

from sublet.contracts.base import encode
from sublet.contracts.job_spec import RunSpec, check_kept_folders
from sublet.contracts.jobs import MAX_SUBMISSION_BYTES, Submission
from sublet.jobspec.grids import Grid
from sublet.jobspec.placeholders import PLAIN, Texts, names_in
from sublet.units import format_size

# As `RunSpec` declares it. A record with a longer one could not be read from the journal.
_KEPT_PATH_CHARACTERS = 1000
# Each is looked at again for every task.
_MOST_BRACES = 1000


def of(job: RunSpec) -> Texts:
    return Texts(job.command, job.env, job.keep)


def check(asked: Submission, lines: Iterable[str] | None, highest_index: int) -> None:
    """Raises `ValueError`."""
    texts, grid = of(asked), asked.grid or {}
    braces = sum(it.count("{") for it in (*texts.command, *texts.env.values(), *texts.keep))
    if braces > _MOST_BRACES and (grid or texts.kept_paths):
        raise ValueError(
            f"the command and its variables have over {_MOST_BRACES:,} of {{; move that text to a file"
        )
    if lines and (scripts := texts.scripts_with_kept_paths()):
        raise ValueError(
            f"a line is never put into a script, where a shell would run it; in {scripts[0][:60]!r}, "
            'write "$SUBLET_TASK_LINE" for {}'
        )
    copies = texts.used(grid)
    if unused := next((name for name in grid if not copies[name]), None):
        raise ValueError(
            f"nothing uses the grid's {unused}; put it in the command, like {unused}={{{unused}}}"
        )
    values: dict[str, Iterable[str]] = {**grid, PLAIN: lines or [str(highest_index)]}
    if copies.total() > 1:  # one line alone always fits
        added = sum(count * max(map(len, map(encode, values[name]))) for name, count in copies.items())
        if added > MAX_SUBMISSION_BYTES:
            most = format_size(MAX_SUBMISSION_BYTES)
            raise ValueError(
                f"{copies[PLAIN]} copies of the longest line are over {most}; use fewer {{}}, or read SUBLET_TASK_LINE"
                if lines
                else f"the values would add over {most} to a task; use fewer placeholders, or shorter values"
            )
    _check_kept_folders(Texts((), {}, texts.keep), grid, values)


def _check_kept_folders(kept: Texts, grid: Grid, values: Mapping[str, Iterable[str]]) -> None:
    for name in dict.fromkeys(names_in(kept.keep)) if grid else ():
        if name not in grid:
            raise ValueError(
                f"a kept folder has {{{name}}}, and the grid has no {name}; add it, or check its spelling"
            )
        # The node checks each task's folders again, so this only tells of the usual mistake sooner.
        if odd := next((it for it in grid[name] if {"", ".", ".."}.intersection(it.split("/"))), None):
            check_kept_folders(tuple(kept.filled(PLAIN, {name: odd}).keep))
    longest = {name: max(values[name], key=len) for name in kept.used(grid)}
    for path, filled in zip(kept.keep, kept.filled(longest.get(PLAIN, ""), longest).keep, strict=True):
        if len(filled) > _KEPT_PATH_CHARACTERS:
            raise ValueError(
                f"the kept folder {path[:80]!r} would be over {_KEPT_PATH_CHARACTERS} characters for some task; "
                "use shorter lines or values"
            )
