"""Runs CPython 3.11's own tests of `ProcessPoolExecutor` on `sublet.Executor`. Arguments are patterns of their ids."""

import importlib
import inspect
import os
import sys
import unittest
from concurrent import futures
from fnmatch import fnmatch

import sublet

# The tests that are left out, each with a private name that it uses.
PRIVATE = {
    "FailingInitializerTest.test_initializer": "._broken",
    ".test_context_manager_shutdown": "._processes",
    ".test_del_shutdown": "._processes",
    ".test_idle_process_reuse_multiple": "._processes",
    ".test_idle_process_reuse_one": "._processes",
    ".test_killed_child": "._processes",
    ".test_max_tasks_per_child": "._processes",
    ".test_max_tasks_per_child_defaults_to_spawn_context": "._mp_context",
    ".test_processes_terminate": "._processes",
    ".test_saturation": "._processes",
    ".test_shutdown_deadlock_pickle": "._executor_manager_thread",
    ".test_shutdown_no_wait": "._processes",
    ".test_traceback": "._RemoteTraceback",
}


def is_left_out(test):
    private = next((name for ending, name in PRIVATE.items() if test.id().endswith(ending)), None)
    assert not private or private in inspect.getsource(getattr(test, test.id().rpartition(".")[2])), test
    return private is not None


def main():
    futures.ProcessPoolExecutor = sublet.Executor
    module = importlib.import_module("test.test_concurrent_futures")
    run_python = module.assert_python_ok

    def with_one_line_changed(flag, program):
        changed = program.replace("from concurrent.futures import Executor", "from sublet import Executor")
        return run_python(flag, changed, PYTHONPATH=os.environ["PYTHONPATH"])

    module.assert_python_ok = with_one_line_changed
    tests = [
        test
        for suite in unittest.defaultTestLoader.loadTestsFromModule(module)
        for test in suite
        if getattr(test, "executor_type", None) is sublet.Executor
        and any(fnmatch(test.id(), pattern) for pattern in sys.argv[1:])
        and not is_left_out(test)
    ]
    result = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(tests))
    sys.exit(not (tests and result.wasSuccessful()))


if __name__ == "__main__":
    main()
