"""Runs the manual's examples on one simulated cluster."""

import pytest

from tests.support import examples, manual
from tests.support.cluster import SUBLET


@pytest.mark.slow
def test_the_examples_run(up):
    pages = examples.run_all(up(gpus=4, window="0", stop_grace=0), manual.ROOT, SUBLET)
    names = ("README", "jobs", "files", "owners", "python", "sweeps", "health", "layouts")
    assert pages >= {f"{it}.md" for it in names}
