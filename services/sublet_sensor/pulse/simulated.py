"""The pulse of simulated GPUs. It occupies them as a real pulse would, and makes up an H100's figures."""

import random
from collections.abc import Iterator, Sequence
from itertools import permutations

from sublet import simulated
from sublet.contracts.health import Conditions, Copy, Run
from sublet_sensor.pulse.protocol import Began, Copied, Line, Measured

_PRODUCT_MS = 0.38
_CLOCK_MHZ = 1980
_GB_PER_SECOND = 370


def _run(impairment: str) -> Run:
    usual_ms = _PRODUCT_MS * (1.5 if impairment == "slow" else 1)
    passes_ms = [usual_ms * random.uniform(0.99, 1.01) for _ in range(5)]
    passes_ms[random.randrange(5)] *= 4 if impairment == "stalling" else 1
    return Run(passes_ms=tuple(passes_ms), sm_clock_mhz=_CLOCK_MHZ, correct=impairment != "wrong")


def pulse(uuids: Sequence[str], runs: int, copies: bool) -> Iterator[Line]:
    simulated.occupy(uuids)
    impairments = {uuid: simulated.impairment_of(uuid) for uuid in uuids}
    for uuid in uuids:
        yield Began(uuid, Conditions(model=simulated.MODEL, max_sm_clock_mhz=_CLOCK_MHZ))
        yield Measured(uuid, tuple(_run(impairments[uuid]) for _ in range(runs)))
    for source, target in permutations(uuids, 2) if copies else ():
        share = 0.01 if "link" in (impairments[source], impairments[target]) else random.uniform(0.98, 1.02)
        speed = _GB_PER_SECOND * share
        yield Copied(Copy(source=source, target=target, gb_per_second=speed, peer_access=True))
