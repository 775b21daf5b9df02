"""An Optuna search on lent GPUs. Replace SPACE and `train` with your own.

python examples/optuna_search.py --trials 50 --storage sqlite:///study.db

The study stays in this program, and workers get only each trial's parameters. So an evicted trial runs again, and
Optuna never hears of it. If this program is stopped, the same command finishes the trials that it had started.
"""

import argparse
import random
from concurrent.futures import FIRST_COMPLETED, wait

import optuna
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState

import sublet

SPACE = {"rate": FloatDistribution(1e-4, 1e-1, log=True), "momentum": FloatDistribution(0, 0.9)}


def train(rate, momentum):
    """Fit a line by gradient descent, and return the loss. This runs on a worker."""
    data = random.Random(0)
    weight = velocity = 0.0
    for _ in range(200):
        x = data.uniform(-1, 1)
        velocity = momentum * velocity + 2 * x * (weight * x - 3 * x)
        weight -= rate * velocity
    return (weight - 3) ** 2


def main(objective=train):
    parser = argparse.ArgumentParser()
    parser.add_argument("--trials", type=int, default=20, help="how many the study has in the end")
    parser.add_argument("--parallel", type=int, default=4, help="the most trials at once")
    parser.add_argument("--storage", help="like sqlite:///study.db, for one copy of this program at a time")
    args = parser.parse_args()

    # With constant_liar, trials that run side by side do not all try the same place.
    sampler = optuna.samplers.TPESampler(constant_liar=True)
    study = optuna.create_study(study_name="line", storage=args.storage, sampler=sampler, load_if_exists=True)
    unfinished = []
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        if trial.params.keys() == SPACE.keys():
            unfinished.append(trial)
        else:  # the program was stopped while it chose the parameters
            study.tell(trial.number, state=TrialState.FAIL)
    left = args.trials - len(study.trials)

    executor, running = sublet.Executor(max_workers=args.parallel, name="optuna"), {}
    try:
        while unfinished or left > 0 or running:
            while len(running) < args.parallel and (unfinished or left > 0):
                if unfinished:
                    trial = unfinished.pop()
                else:
                    trial, left = study.ask(SPACE), left - 1
                running[executor.submit(objective, **trial.params)] = trial.number
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                number = running.pop(future)
                if error := future.exception():
                    study.tell(number, state=TrialState.FAIL)
                    raise error
                study.tell(number, future.result())
                print(f"trial {number}: {future.result():.3g}")
    finally:
        executor.stop()
    print(f"best: {study.best_value:.3g} with {study.best_params}")
    return study


if __name__ == "__main__":
    main()
