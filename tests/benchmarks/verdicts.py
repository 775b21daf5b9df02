"""The CPU time of judging one pulse on 6 GPUs and on 60. A pulse has a copy for each ordered pair of GPUs,
so the work grows as their square. It fails if the time for each copy more than doubles."""

import sys
import time
from itertools import permutations

from sublet.contracts.health import Conditions, Copy, GpuPulse, Run
from sublet_sensor.health.pulse_checks import PulseChecks, summary
from sublet_sensor.pulse.protocol import Measurements
from tests.support.health import health_rules

H100 = Conditions(model="NVIDIA H100")
RULES = health_rules()
# The speed of the copy from one GPU to another, in GB/s.
LINKS = {
    "all sound": lambda source, target: 370,
    "all bad": lambda source, target: 1,
    "bad pairs": lambda source, target: 1 if (source + 1) * (target + 1) % 7 < 3 else 370,
}


def measured(count, speed):
    uuids = [f"GPU-{index}" for index in range(count)]
    return Measurements(
        conditions=dict.fromkeys(uuids, H100),
        runs=dict.fromkeys(uuids, (Run(passes_ms=(0.4,) * 5),) * RULES.runs),
        copies=[
            Copy(source=uuids[a], target=uuids[b], gb_per_second=speed(a, b))
            for a, b in permutations(range(count), 2)
        ],
    )


def judge_once(count, speed):
    """The CPU seconds that it took."""
    past, first, second = measured(count, LINKS["all sound"]), measured(count, speed), measured(count, speed)
    history = {
        uuid: [summary(H100, runs, (it for it in past.copies if it.source == uuid))]
        for uuid, runs in past.runs.items()
    }
    began = time.process_time()
    judge = PulseChecks(RULES, history)
    second = second if judge.suspects(first) else None
    for index, uuid in enumerate(history):
        judge.verdict(GpuPulse(index=index, uuid=uuid, outcome="could_not_run"), first, second)
    return time.process_time() - began


def main():
    print(f"{'links':<12}{'6 GPUs':>10}{'60 GPUs':>11}  for each copy")
    worst = 0
    for name, speed in LINKS.items():
        few, many = (min(judge_once(count, speed) for _ in range(5)) for count in (6, 60))
        growth = (many / (60 * 59)) / (few / (6 * 5))
        print(f"{name:<12}{few * 1000:>7.1f} ms{many * 1000:>8.1f} ms  {growth:.2f} times")
        worst = max(worst, growth)
    return int(worst > 2)


if __name__ == "__main__":
    sys.exit(main())
