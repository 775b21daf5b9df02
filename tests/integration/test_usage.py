"""What real guests used, as `sublet job` shows it."""

import sys

from sublet.contracts.lease_usage import Caps

MIB = 2**20


def python(code):
    return [sys.executable, "-c", code]


def test_a_running_attempt_shows_its_use_and_keeps_it_after_an_eviction(lending):
    code = """
import subprocess, sys
from sublet import simulated
simulated.occupy(memory_bytes=3 * 2**30, utilization_pct=60)
data = b"x" * 60 * 2**20
subprocess.run([sys.executable, "-c", "import time; data = b'x' * 60 * 2**20; time.sleep(170)"])
"""
    job_id = lending.client.submit(python(code), mem="1GiB", requeue=False)

    def measured(job):
        usage = job.attempts and job.attempts[0].usage
        return usage and usage.gpu_utilization_pct and (usage.peak_host_memory_bytes or 0) > 120 * MIB

    running = lending.until_job(job_id, measured).attempts[0]
    with lending.claim():
        evicted = lending.until_ended(job_id)
    assert (running.status, evicted.status, evicted.stderr_tail) == ("running", "preempted", None)
    for usage in (running.usage, evicted.usage):
        assert (usage.peak_gpu_memory_bytes, usage.caps) == (3 * 2**30, Caps(memory_bytes=2**30))
        assert 0 < usage.gpu_utilization_pct <= 60
        assert 120 * MIB < usage.peak_host_memory_bytes < 200 * MIB


def test_a_brief_failure_has_its_peak_and_its_last_lines_and_the_next_job_has_its_own(lending):
    failed = lending.client.run(python("print('out'); b'x' * 100 * 2**20; raise ValueError('no data')"))
    (attempt,) = lending.json("job", failed.id)["attempts"]
    assert 100 * MIB < attempt["usage"]["peak_host_memory_bytes"] < 150 * MIB
    lines = attempt["stderr_tail"].splitlines()
    assert (lines[0], lines[-1]) == ("Traceback (most recent call last):", "ValueError: no data")
    (attempt,) = lending.client.run(["true"]).attempts
    assert (0 < attempt.usage.peak_host_memory_bytes < 50 * MIB, attempt.stderr_tail) == (True, None)


def test_a_job_that_is_stopped_at_its_memory_cap_never_shows_less(lending):
    code = "import os, time; child = os.fork(); data = b'x' * 40 * 2**20; os.wait() if child else time.sleep(170)"
    (attempt,) = lending.client.run(["sh", "-c", '"$@"; exit 1', "sh", *python(code)], mem="64MiB").attempts
    assert (attempt.reason, attempt.usage.caps.memory_bytes) == ("over_limit", 64 * MIB)
    assert attempt.usage.peak_host_memory_bytes >= 64 * MIB
