"""CPython's own tests of `ProcessPoolExecutor`, on `sublet.Executor`. `make cpython-tests` runs them all."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import need

UNPACKED = Path(sys.prefix, "cpython")
# None of these depends on how long a worker takes to start.
QUICK = [
    "*SpawnInitializerTest.*",
    "*Spawn*.test_error_at_task_pickle",
    "*Spawn*.test_error_at_task_unpickle",
    "*Spawn*.test_exit_during_func_exec_on_worker",
    "*Spawn*.test_map_chunksize",
    "*Spawn*.test_max_workers_negative",
    "*Spawn*.test_run_after_shutdown",
]
EVERY = {method: [f"*.ProcessPool{method}[A-Z]*"] for method in ("Spawn", "Fork", "Forkserver")}
PARTS = EVERY if os.environ.get("CPYTHON_EVERY_TEST") else {"quick": QUICK}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("part", PARTS)
def test_cpython_s_tests_pass(lending, part):
    if sys.version_info[:2] != (3, 11):
        pytest.skip("these tests are laid out differently in later versions of Python")
    is_installed = importlib.util.find_spec("test") and importlib.util.find_spec(
        "test.test_concurrent_futures"
    )
    need(is_installed or UNPACKED.exists(), "needs Debian's libpython3.11-testsuite: make .venv/cpython")
    command = [sys.executable, "-P", Path(__file__).parents[1] / "support/cpython_futures.py", *PARTS[part]]
    env = lending.env | {"PYTHONPATH": str(UNPACKED)}
    assert subprocess.run(command, env=env, cwd=lending.folder).returncode == 0
