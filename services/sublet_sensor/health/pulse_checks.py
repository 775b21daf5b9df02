"""The verdict on a pulse.

A run fails by breaking a fixed limit, or by being slower than the GPU's own past or than its siblings.
A failed run only makes the GPU a suspect. The GPU fails when a second process confirms the fault.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sublet.contracts.health import Check, Conditions, Copy, Fault, GpuPulse, Run
from sublet_sensor.health.thresholds import Thresholds, fault
from sublet_sensor.pulse.protocol import Measurements

# The share of both processes' runs that must fail on timing. A busy host gives a healthy GPU a bad run now and then.
_FAILING_SHARE = 0.25
# Copies vary more than products do, and a link that has degraded loses half its speed or more.
_COPY_SHARE_OF_PAST = 0.6
# This is scaled down for a GPU whose PCIe link is narrower than its siblings'.
_COPY_SHARE_OF_SIBLINGS = 0.4
_FEWEST_FOR_COPY_SIBLINGS = 4
# Of several failed checks, the first here names the verdict. Being merely slower than usual comes after these.
_ORDER: tuple[Check, ...] = ("result", "completion", "latency", "variance", "clock", "copy")
_NOTHING = Measurements()
# NVML's reasons for a low clock. An L4 or a T4 is built to run at under half its maximum, held there by its power cap.
_IDLE, _APPLICATION_CLOCKS, _POWER_CAP = 0x1, 0x2, 0x4
_CAPS = _APPLICATION_CLOCKS | _POWER_CAP


class Baseline(Struct, frozen=True):
    """A GPU's typical figures in a pulse that it passed."""

    conditions: Conditions
    mean_ms: float
    sm_clock_mhz: float | None = None
    # The speed of copies to each other GPU, by UUID.
    gb_per_second: dict[str, float] = {}


class _Reference(NamedTuple):
    whose: str
    mean_ms: float
    sm_clock_mhz: float | None


class _Analysis(NamedTuple):
    """What all verdicts need from one process's measurements, by UUID. It is computed once for each process."""

    found: Measurements
    summaries: dict[str, Baseline]
    # The copies both from and to each GPU.
    copies: dict[str, list[Copy]]
    copy_faults: dict[str, Fault]


def variation(run: Run) -> float:
    mean = fmean(run.passes_ms)
    return math.sqrt(fmean([(it - mean) ** 2 for it in run.passes_ms])) / mean


def _without_first_pass(runs: Sequence[Run]) -> Sequence[Run]:
    """Drop a process's first pass. It may be slow despite the warm-up, and would be so in the second process too."""
    return [replace(runs[0], passes_ms=runs[0].passes_ms[1:]), *runs[1:]] if len(runs) > 1 else runs


def _only_capped(run: Run, runs: Sequence[Run]) -> bool:
    """Whether a cap, and nothing else, held a run's clock down. The power cap's bit flickers, so any run may show it."""
    capped = any((it.clock_reasons or 0) & _CAPS for it in runs)
    return capped and not (run.clock_reasons or 0) & ~(_CAPS | _IDLE)


def _kind(found: Fault) -> str:
    """Group checks that confirm each other. The timing checks do, since a stall makes a run slow or uneven."""
    return "timing" if found.check in ("latency", "variance", "clock") else found.check


def _known_median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def summary(conditions: Conditions, runs: Sequence[Run], copies: Iterable[Copy] = ()) -> Baseline:
    speeds = {it.target: it.gb_per_second for it in copies if it.gb_per_second}
    mean_ms = median(fmean(run.passes_ms) for run in runs)
    return Baseline(conditions, mean_ms, _known_median(run.sm_clock_mhz for run in runs), speeds)


class PulseChecks:
    """Judges a pulse. `history` has every GPU of the node, each with its baselines, oldest first."""

    def __init__(self, rules: Thresholds, history: Mapping[str, Sequence[Baseline]]) -> None:
        self._rules = rules
        self._history = history
        self._analyses: list[_Analysis] = []

    def suspects(self, found: Measurements) -> set[str]:
        return {uuid for uuid in self._history if self._faults(uuid, found)}

    def newly_suspect(self, uuid: str, first: Measurements, second: Measurements | None) -> Fault | None:
        """A fault that only the second process found. A timing fault after a clean first run is noise, and ignored."""
        if second is None or self._faults(uuid, first):
            return None
        late = self._faults(uuid, second)
        return next((it for it in late if uuid not in first.runs or _kind(it) != "timing"), None)

    def verdict(self, gpu: GpuPulse, first: Measurements, second: Measurements | None) -> GpuPulse:
        """Fill in a GPU's result. `second` is the confirming process, which must have run if the GPU is a suspect."""
        uuid = gpu.uuid
        again = second or _NOTHING
        gpu = replace(
            gpu,
            runs=first.runs.get(uuid, ()),
            copies=tuple(self._analyse(first).copies.get(uuid, ())),
            confirming_runs=again.runs.get(uuid, ()),
            confirming_copies=tuple(self._analyse(again).copies.get(uuid, ())),
            conditions=first.conditions.get(uuid) or again.conditions.get(uuid),
        )
        suspicions = self._faults(uuid, first)
        runs = gpu.runs + gpu.confirming_runs
        if gpu.conditions and runs:
            typical = summary(gpu.conditions, runs)
            gpu = replace(
                gpu,
                mean_ms=typical.mean_ms,
                cv=median(map(variation, runs)),
                sm_clock_mhz=typical.sm_clock_mhz,
                limits=self._limits(gpu, gpu.conditions, first if gpu.runs else again),
                skipped=self._skipped(gpu, typical),
            )
        if late := self.newly_suspect(uuid, first, second):
            return _not_run(gpu, f"found once, and not confirmed: {late.detail}")
        if not (suspicions or runs):
            return _not_run(gpu, first.why_not(uuid))
        if not suspicions:
            return replace(gpu, outcome="passed", detail=_passed(gpu))
        suspicion = suspicions[0].detail
        faults = self._confirmed(suspicions, self._faults(uuid, again), len(runs))
        if faults:
            worst = faults[0]
            return replace(gpu, outcome="failed", reason=worst.reason, detail=worst.detail, faults=faults)
        if not gpu.confirming_runs:
            return _not_run(gpu, f"{again.why_not(uuid)}, before confirming: {suspicion}")
        detail = f"{_passed(gpu)}; a second run did not confirm: {suspicion}"
        return replace(gpu, outcome="passed", detail=detail)

    def _analyse(self, found: Measurements) -> _Analysis:
        if known := next((it for it in self._analyses if it.found is found), None):
            return known
        summaries = {uuid: summary(found.conditions[uuid], runs) for uuid, runs in found.runs.items() if runs}
        copies = defaultdict(list)
        for copy in found.copies:
            for end in {copy.source, copy.target}:
                copies[end].append(copy)
        self._analyses.append(_Analysis(found, summaries, copies, _blame_links(self._bad_copies(found))))
        return self._analyses[-1]

    def _confirmed(self, first: list[Fault], second: list[Fault], runs: int) -> tuple[Fault, ...]:
        both = {_kind(it) for it in first} & {_kind(it) for it in second}
        if sum(_kind(it) == "timing" for it in first + second) < _FAILING_SHARE * runs:
            both.discard("timing")
        kept = [it for it in first + second if _kind(it) in both]
        counts = Counter(it.check for it in kept)
        decisive = ("result", "completion")
        kept.sort(key=lambda it: (it.check not in decisive, -counts[it.check], _ORDER.index(it.check)))
        return tuple({it.check: it for it in kept}.values())

    def _faults(self, uuid: str, found: Measurements) -> list[Fault]:
        """The faults that one process found in a GPU, with at most one timing fault for each run."""
        faults = []
        if error := found.failed.get(uuid):
            faults.append(fault("completion", error))
        runs = found.runs.get(uuid, ())
        if not all(run.correct for run in runs):
            faults.append(fault("result", "a matrix product came out wrong", "person"))
        if runs and not (conditions := found.conditions[uuid]).shared:
            references = [*self._references(uuid, conditions, found)]
            for run in _without_first_pass(runs):
                timing = self._timing(run, conditions, references, capped=_only_capped(run, runs))
                if first := next((it for it in timing if it.check not in self._rules.off), None):
                    faults.append(first)
        if bad_link := self._analyse(found).copy_faults.get(uuid):
            faults.append(bad_link)
        return [it for it in faults if it.check not in self._rules.off]

    def _timing(
        self, run: Run, conditions: Conditions, references: Sequence[_Reference], *, capped: bool
    ) -> Iterator[Fault]:
        rules, mean, cv, clock = self._rules, fmean(run.passes_ms), variation(run), run.sm_clock_mhz
        if mean > (limit := rules.limit_ms(conditions.model, run)):
            text = f"a product takes {mean:.3g} ms, over the limit of {limit:.3g}"
            yield fault("latency", text, mean_ms=mean, limit_ms=limit, cv=cv)
        if cv > (limit := rules.pulse_cv_max):
            text = f"its times vary by {cv:.3f} around {mean:.3g} ms, over the limit of {limit:g}"
            yield fault("variance", text, cv=cv, limit_cv=limit, mean_ms=mean)
        top = conditions.max_sm_clock_mhz
        if clock and top and not capped and clock * 100 < top * rules.min_clock_pct:
            text = f"its clock is {clock} MHz under load, and its maximum is {top}"
            yield fault("clock", text, sm_clock_mhz=clock, limit_mhz=top * rules.min_clock_pct / 100)
        for whose, usual_ms, usual_mhz in references:
            if mean > (limit := usual_ms * (1 + rules.slow_pct / 100)):
                text = f"a product takes {mean:.3g} ms, {mean / usual_ms - 1:.0%} longer than {whose} {usual_ms:.3g}"
                yield fault("latency", text, mean_ms=mean, limit_ms=limit, cv=cv)
            # A power cap moves the clock about, so one reading of it gets twice the margin of a time.
            if clock and usual_mhz and clock < (limit := usual_mhz / (1 + 2 * rules.slow_pct / 100)):
                text = f"its clock is {clock} MHz under load, against {whose} {usual_mhz:.0f}"
                yield fault("clock", text, sm_clock_mhz=clock, limit_mhz=limit)

    def _past(self, uuid: str, conditions: Conditions | None) -> list[Baseline]:
        return [it for it in self._history.get(uuid, ()) if it.conditions == conditions]

    def _references(self, uuid: str, conditions: Conditions, found: Measurements) -> Iterator[_Reference]:
        siblings, summaries = [], self._analyse(found).summaries
        for other in self._history.keys() - {uuid}:
            if other in summaries and summaries[other].conditions == conditions:
                siblings.append(summaries[other])
            else:
                siblings += self._past(other, conditions)[-1:]
        for switch, whose, baselines in (
            ("history", "its own usual", self._past(uuid, conditions)),
            ("siblings", "its siblings'", siblings),
        ):
            if baselines and switch not in self._rules.off:
                clock = _known_median(it.sm_clock_mhz for it in baselines)
                yield _Reference(whose, median(it.mean_ms for it in baselines), clock)

    def _bad_copies(self, found: Measurements) -> dict[tuple[str, str], Fault]:
        """The fault of each bad copy, by its source and target."""
        floors = self._sibling_floors(found)
        return {
            (it.source, it.target): why
            for it in found.copies
            if (why := self._bad_copy(it, found, floors.get(it.source)))
        }

    def _bad_copy(
        self, copy: Copy, found: Measurements, sibling_floor: tuple[float, str] | None
    ) -> Fault | None:
        rules, speed, conditions = self._rules, copy.gb_per_second, found.conditions.get(copy.source)
        if "copy" in rules.off:
            return None
        if speed is None:
            return fault("copy", "a copy between it and another GPU did not finish")
        if not copy.intact and "result" not in rules.off:
            return fault("result", "a copy between it and another GPU delivered wrong bytes", "person")
        if conditions and conditions.shared:
            return None
        fixed = rules.limit_gb_per_second(copy)
        floors = [(fixed, f"under the limit of {fixed:.3g}")]
        usual = _known_median(it.gb_per_second.get(copy.target) for it in self._past(copy.source, conditions))
        if usual and "history" not in rules.off:
            floors.append((usual * _COPY_SHARE_OF_PAST, f"against its own usual {usual:.3g}"))
        if sibling_floor:
            floors.append(sibling_floor)
        for floor, text in floors:
            if speed < floor:
                detail = f"a copy between it and another GPU ran at {speed:.3g} GB/s, {text}"
                return fault("copy", detail, gb_per_second=speed, limit_gb_per_second=floor)
        return None

    def _sibling_floors(self, found: Measurements) -> dict[str, tuple[float, str]]:
        """Limits on copy speed from siblings. Links differ by design, so only each GPU's best copy is compared."""
        best: dict[str, float] = {}
        links: dict[str, float] = {}
        for copy in found.copies:
            links[copy.source] = max(links.get(copy.source, 0), copy.pcie_gb_per_second or 0)
            best[copy.source] = max(best.get(copy.source, 0), copy.gb_per_second or 0)
        alike = len({found.conditions.get(it) for it in best}) == 1
        all_took_part = len(best) == len(self._history) >= _FEWEST_FOR_COPY_SIBLINGS
        if not (alike and all_took_part) or "siblings" in self._rules.off:
            return {}
        # Only the slowest GPU can be below a share of every other GPU's speed.
        (slowest, speed), (second, others) = sorted(best.items(), key=lambda it: it[1])[:2]
        floor = others * _COPY_SHARE_OF_SIBLINGS
        if 0 < links[slowest] < links[second]:
            floor *= links[slowest] / links[second]
        return {slowest: (floor, f"against its siblings' {others:.3g}")} if speed < floor else {}

    def _limits(self, gpu: GpuPulse, conditions: Conditions, found: Measurements) -> dict[str, float]:
        rules, references = self._rules, self._references(gpu.uuid, conditions, found)
        fixed = max(rules.limit_ms(conditions.model, run) for run in gpu.runs + gpu.confirming_runs)
        relative = [it.mean_ms * (1 + rules.slow_pct / 100) for it in references]
        return {
            "mean_ms": min([fixed, *relative]),
            "published_mean_ms": rules.threshold_ms(conditions.model),
            "cv": rules.pulse_cv_max,
            "gb_per_second": min(map(rules.limit_gb_per_second, gpu.copies), default=rules.p2p_min_gbs or 0),
            "sm_clock_pct": rules.min_clock_pct,
        }

    def _skipped(self, gpu: GpuPulse, typical: Baseline) -> tuple[Check, ...]:
        skipped = set(self._rules.off)
        if typical.conditions.shared:
            skipped |= {"latency", "variance", "clock"}
        if not typical.sm_clock_mhz:
            skipped.add("clock")
        if not gpu.copies:
            skipped.add("copy")
        return tuple(check for check in _ORDER if check in skipped)


def _blame_links(bad: Mapping[tuple[str, str], Fault]) -> dict[str, Fault]:
    """Blame each bad link on the end that has more bad links, or on both ends if they have equally many."""
    # For each GPU that is not yet blamed: its bad copies in the order made, and the other end of each.
    own: dict[str, list[tuple[str, Fault]]] = defaultdict(list)
    for (source, target), why in bad.items():
        own[source].append((target, why))
        own[target].append((source, why))
    peers = {uuid: {peer for peer, _ in copies} for uuid, copies in own.items()}
    blamed = {}
    while most := max(map(len, peers.values()), default=0):
        worst = [uuid for uuid, ends in peers.items() if len(ends) == most]
        for uuid in worst:
            faults = (why for peer, why in own[uuid] if peer in peers[uuid])
            first = min(faults, key=lambda why: why.clears != "person")
            blamed[uuid] = replace(first, peers=tuple(sorted(peers[uuid])))
        for uuid in worst:
            for peer in peers.pop(uuid):
                peers[peer].discard(uuid)
    return blamed


def _not_run(gpu: GpuPulse, detail: str) -> GpuPulse:
    return replace(gpu, outcome="could_not_run", detail=detail)


def _passed(gpu: GpuPulse) -> str:
    return f"{gpu.mean_ms:.3g} ms a product, varying by {gpu.cv:.3f}"
