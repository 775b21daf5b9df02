"""Both placement policies: three seeds on each trace named as FILE:WARMUP, or else ten made-up traces of each kind."""

import argparse
from pathlib import Path
from statistics import fmean

from sublet.accounting import owner_activity
from sublet.units import parse_duration
from sublet_scheduler.placement.simulator import Settings, replay
from tests.support.traces import DAY, KINDS, generate

FIGURES = ("wasted_gpu_hours", "mean_turnaround_hours", "completed_gpu_hours")


def row(name, samples, *settings, declared="exact", every=None):
    results = [
        replay(it, Settings(*settings, seed, declared, checkpoint_seconds=every))[0]
        for seed, it in enumerate(samples, 1)
    ]
    waste, turnaround, completed = (fmean(getattr(it, figure) for it in results) for figure in FIGURES)
    long_ones = fmean(it.completions["14400"] for it in results)
    what = f"{name:<14}{settings[1]:<5}{settings[0]:<14}{declared:<9}"
    print(f"{what}{waste:>8.0f}{turnaround:>12.3f}{completed:>11.0f}{long_ones:>8.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", metavar="FILE:WARMUP")
    parser.add_argument("--checkpoint-every", type=parse_duration, metavar="DURATION")
    arguments = parser.parse_args()
    named, every = [it.rpartition(":") for it in arguments.traces], arguments.checkpoint_every
    given = [
        (Path(file).stem, [owner_activity.read(Path(file))] * 3, float(warmup)) for file, _, warmup in named
    ]
    made_up = ((kind, [generate(kind, seed=seed) for seed in range(10)], 4 * DAY) for kind in KINDS)
    print(f"{'trace':<14}{'load':<5}{'policy':<14}{'lengths':<9}  wasted  turnaround  completed  4-hour")
    for name, samples, warmup in given or made_up:
        for load in (0.3, 0.8):
            for policy in ("longest-idle", "survival"):
                row(name, samples, policy, load, warmup, every=every)
        for declared in ("wrong", "program", "nothing") if given and not every else ():
            row(name, samples, "survival", 0.8, warmup, declared=declared)


if __name__ == "__main__":
    main()
