"""Parses a layout in any of its spellings, and packs its ranks onto nodes. Mistakes raise `ValueError`."""

import ast
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

from sublet.contracts.layouts import Count, Layout, Plan, Share
from sublet.formats.suggest import did_you_mean
from sublet.units import plural

MAX_RANKS = 4096
MAX_NODES = 256
_MAX_GPUS = 1024
_MAX_COUNT = 10**6
_MAX_EXPRESSION = 100

_COUNTS = {
    "cpu_processes": ("processes", "cores", "ranks"),
    "cpu_threads": (
        "threads_per_cpu_process",
        "threads_pre_cpu_process",
        "threads_per_process",
        "cores_per_rank",
    ),
    "gpu_processes": ("gpus",),
    "gpu_threads": ("threads_per_gpu_process", "threads_pre_gpu_process"),
    "gpus_per_rank": (),
    "ranks_per_node": (),
}
_TYPES = {
    "cpu_process_type": ("OS", "POSIX", "MPI"),
    "gpu_process_type": ("OS", "POSIX", "MPI", "CUDA", "OpenCL"),
    **dict.fromkeys(["cpu_thread_type", "threading_type"], ("OS", "POSIX", "OpenMP")),
    **dict.fromkeys(["gpu_thread_type", "gpu_type"], ("OS", "POSIX", "CUDA", "OpenCL")),
}
_SWITCHES = ("mpi", "use_mpi", "open_mp", "see_all_gpus")
_STANDARD_NAME = {spelling: name for name, others in _COUNTS.items() for spelling in (name, *others)}
KEYS = frozenset((*_STANDARD_NAME, *_TYPES, *_SWITCHES))

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}


class Counts(NamedTuple):
    """A layout's counts, on nodes of one size."""

    ranks: int
    threads: int
    gpu_ranks: int
    gpus_per_rank: int
    ranks_per_node: int


def parse(description: Mapping[str, object]) -> Layout:
    counts: dict[str, Count] = {}
    given_as: dict[str, str] = {}
    words: dict[str, bool] = {}

    def take(name: str, key: str, value: object) -> None:
        count = _count(key, value)
        if counts.setdefault(name, count) != count:
            raise ValueError(f"{given_as[name]} and {key} disagree about {name}; leave one of them out")
        given_as[name] = key

    for key, value in description.items():
        if key not in KEYS:
            advice = did_you_mean(key, sorted(KEYS), "docs/layouts.md lists the keys")
            raise ValueError(f"a layout has no key {key[:60]!r}; {advice}")
        if value is None:
            continue
        name = _STANDARD_NAME.get(key, "")
        if name.endswith("_processes") and isinstance(value, str) and ":" in value:
            processes, _, threads = value.partition(":")
            take(name, key, processes)
            take(name.replace("processes", "threads"), key, threads)
        elif name:
            take(name, key, value)
        else:
            words[key] = _is_on(key, value)
    counts.pop("gpu_threads", None)  # only the program uses it
    if "gpus_per_rank" in counts and description.get("gpus") is not None:
        raise ValueError(
            "gpus and gpus_per_rank both say how many GPUs; leave one of them out, "
            "or say how many ranks have GPUs with gpu_processes"
        )
    if "gpus_per_rank" in counts and "gpu_processes" not in counts:
        counts["gpu_processes"] = counts.get("cpu_processes", 1)
    said = {words[key] for key in ("mpi", "use_mpi", "cpu_process_type") if key in words}
    if len(said) > 1:
        raise ValueError("mpi and cpu_process_type disagree; leave one of them out")
    mpi = True in said or words.get("gpu_process_type", False)
    layout = Layout(**counts, mpi=mpi, see_all_gpus=words.get("see_all_gpus", False))
    if not depends_on_node(layout):
        resolve(layout, 1, 1)
    return layout


def override(description: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A description with changes. Each change replaces the keys that set the same count, in any spelling."""
    replaced = {_STANDARD_NAME.get(key, key) for key in changes}
    replaced |= {"use_mpi", "cpu_process_type"} if "mpi" in changes else set()
    replaced |= {"gpus_per_rank"} if "gpus" in changes else set()
    replaced |= {"gpu_processes"} if "gpus_per_rank" in changes and "gpus" in description else set()
    kept: dict[str, Any] = {}
    for key, value in description.items():
        name = _STANDARD_NAME.get(key, key)
        parts = {name: (key, value)}
        if name.endswith("_processes") and isinstance(value, str) and ":" in value:
            names = name, name.replace("processes", "threads")
            if not replaced.isdisjoint(names):
                parts = {it: (it, half) for it, half in zip(names, value.split(":", 1), strict=True)}
        kept.update(part for it, part in parts.items() if it not in replaced)
    return {**kept, **changes}


def _is_on(key: str, value: object) -> bool:
    """Whether a switch is on, or whether a type of process is MPI."""
    allowed = _TYPES.get(key, ("true", "false"))
    word = str(value).strip().lower()
    if word not in map(str.lower, allowed) and (word or key in _SWITCHES):
        raise ValueError(f"{key} is {str(value)[:60]!r}; use one of: {', '.join(allowed)}")
    return word in ("true", "mpi")


def _count(key: str, value: object) -> Count:
    text = str(value).strip()
    try:
        if len(text) > _MAX_EXPRESSION:
            raise SyntaxError
        # Two sizes that nobody has, so that a divisor which is zero for both is always zero.
        number = _evaluate(text, 10007, 101)
    except (SyntaxError, ValueError, ZeroDivisionError):
        raise ValueError(
            f'{key} is {text[:60]!r}; give a number, or arithmetic like "$CPN / 3" on $CPN and $GPN'
        ) from None
    if "$" in text:
        return text
    if number > _MAX_COUNT:
        raise ValueError(f"{key} is {text!r}; it can be {_MAX_COUNT:,} at most")
    if number < 0 or 0 < number < 1:
        raise ValueError(
            f"{key} is {text!r}; give a whole number that is not negative, since nothing is shared"
        )
    return math.floor(number)


@lru_cache(maxsize=1024)
def _evaluate(text: str, cores: int, gpus: int) -> Fraction:
    """Work out an expression. Python's parser reads it, and it is never run as code."""

    def value(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
                return Fraction(str(number))
            case ast.Name(id="_CPN_" | "_GPN_" as name):
                return Fraction(cores if name == "_CPN_" else gpus)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return Fraction(_OPERATORS[type(op)](value(left), value(right)))
        raise SyntaxError

    if "_" in text:
        raise SyntaxError
    for name in ("CPN", "GPN"):
        text = text.replace(f"${name}", f"_{name}_").replace(f"${{{name}}}", f"_{name}_")
    return value(ast.parse(text, mode="eval").body)


def depends_on_node(layout: Layout) -> bool:
    return any(isinstance(getattr(layout, name), str) for name in Layout.__struct_fields__)


def resolve(layout: Layout, cores: int, gpus: int) -> Counts:
    """A layout's counts on nodes that lend `cores` cores and have `gpus` GPUs."""

    def number(name: str, least: int) -> int:
        count: Count = getattr(layout, name)
        where = f" ({count}, on nodes with {plural(cores, 'core')} and {plural(gpus, 'GPU')})"
        try:
            found = count if isinstance(count, int) else math.floor(_evaluate(count, cores, gpus))
        except ZeroDivisionError:
            raise ValueError(f"{name} divides by zero{where}") from None
        if abs(found) > _MAX_COUNT:
            raise ValueError(f"{name} is out of range{where}; it can be {_MAX_COUNT:,} at most")
        if found < least:
            where = where if isinstance(count, str) else ""
            raise ValueError(f"{name} comes to {found}{where}; it must be at least {least}")
        return found

    each = number("gpus_per_rank", 0)
    ranks = max(number("cpu_processes", 0), gpu_ranks := number("gpu_processes", 0))
    if not 1 <= ranks <= MAX_RANKS or gpu_ranks * each > _MAX_GPUS:
        raise ValueError(
            f"a job has 1 to {MAX_RANKS} ranks, and {_MAX_GPUS} GPUs at most; this has {ranks} and {gpu_ranks * each}"
        )
    most = ranks if layout.ranks_per_node is None else number("ranks_per_node", 1)
    return Counts(ranks, number("cpu_threads", 1), gpu_ranks if each else 0, each, most)


def pack(counts: Counts, room: Iterable[tuple[int, int]]) -> dict[int, Share] | None:
    """Put the ranks on the first few nodes of `room`, which has their free cores and GPUs. Keys are positions in it."""
    fits: dict[int, tuple[int, int]] = {}
    places = with_gpus = 0
    for position, (cores, gpus) in enumerate(room):
        ranks = min(cores // counts.threads, counts.ranks_per_node)
        fits[position] = ranks, min(ranks, gpus // (counts.gpus_per_rank or 1))
        places, with_gpus = places + ranks, with_gpus + fits[position][1]
        if places >= counts.ranks and with_gpus >= counts.gpu_ranks:
            break
    else:
        return None
    shares, gpu_ranks, others = {}, range(counts.gpu_ranks), range(counts.gpu_ranks, counts.ranks)
    for position, (ranks, most) in fits.items():
        first, gpu_ranks = gpu_ranks[:most], gpu_ranks[most:]
        rest, others = others[: ranks - len(first)], others[ranks - len(first) :]
        if own := (*first, *rest):
            shares[position] = Share(own, len(own) * counts.threads, len(first) * counts.gpus_per_rank)
    # The node with rank 0 comes first.
    return dict(sorted(shares.items(), key=lambda it: it[1].ranks[0])) if len(shares) <= MAX_NODES else None


def plan(layout: Layout, cores: int, gpus: int) -> Plan:
    """A layout's plan, on as many nodes of this size as it takes."""
    counts = resolve(layout, cores, gpus)
    if counts.threads > cores:
        raise ValueError(f"each rank needs {counts.threads} cores, and a node lends {cores}")
    if counts.gpu_ranks and counts.gpus_per_rank > gpus:
        raise ValueError(f"a rank needs {plural(counts.gpus_per_rank, 'GPU')}, and a node has {gpus}")
    if (shares := pack(counts, repeat((cores, gpus), MAX_NODES))) is None:
        raise ValueError(f"it needs more than {MAX_NODES} nodes, which is the limit")
    return Plan(
        nodes=len(shares),
        cores=counts.ranks * counts.threads,
        gpus=counts.gpu_ranks * counts.gpus_per_rank,
        threads_per_process=counts.threads,
        ranks=counts.ranks,
        mpi=layout.mpi,
        per_node=tuple(shares.values()),
    )
