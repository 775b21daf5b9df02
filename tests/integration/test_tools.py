"""One small sweep for each tool, in which every job is evicted. `make tools` runs longer ones, on both kinds of cluster."""

from tests.support import tool_sweeps
from tests.support.tool_sweeps import Project


def test_submitit_and_hydra_get_their_results_from_a_default_fleet(fleet, scratch):
    project = Project.on_a_default_fleet(fleet(guest_user="nobody"), scratch / "project")
    tool_sweeps.submitit_sweep(project, 2)
    tool_sweeps.hydra_sweep(project, 2)


def test_scikit_learn_finds_through_joblib_what_it_finds_alone(lending):
    tool_sweeps.joblib_sweep(Project.under(lending), 2)


def test_an_eviction_strands_no_trial_of_the_optuna_example(lending):
    tool_sweeps.optuna_sweep(Project.under(lending), 2)
