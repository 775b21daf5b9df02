"""Cutting output down to its last lines. Sublet's own lines are kept among them, and are not counted."""

from collections.abc import Sequence

from msgspec.structs import replace

from sublet.contracts.jobs import LogChunk


def last_lines(chunks: Sequence[LogChunk], count: int) -> tuple[list[LogChunk], bool]:
    """The chunks that hold the last `count` lines, and whether any of the program's output was left out."""
    # The newline before the first line that is wanted, counted from the end.
    left, at_the_end = count, True
    for position in reversed(range(len(chunks))):
        chunk = chunks[position]
        if chunk.stream == "sublet" or not chunk.data:
            # Sublet's lines start with a newline where they end one that the program left open.
            left -= not at_the_end and chunk.data.startswith(b"\n")
            continue
        body = chunk.data.removesuffix(b"\n") if at_the_end else chunk.data
        at_the_end = False
        if left <= 0:
            return _without_blank_start(chunks[position + 1 :]), True
        before, *lines = body.rsplit(b"\n", min(left, len(body)))
        if len(lines) == left:
            rest = chunk.data[len(before) + 1 :]
            return [*([replace(chunk, data=rest)] if rest else []), *chunks[position + 1 :]], True
        left -= len(lines)
    return list(chunks), False


def _without_blank_start(chunks: Sequence[LogChunk]) -> list[LogChunk]:
    return [replace(it, data=it.data.removeprefix(b"\n")) for it in chunks[:1]] + list(chunks[1:])
