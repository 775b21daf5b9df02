"""What the executor makes of a killed guest that is still there."""

import os
import signal
import subprocess
from unittest import mock

import pytest

from sublet.host import processes
from sublet_executor.core import lease
from sublet_executor.guests.keeper_handle import KeeperHandle
from tests.support.cluster import until


@pytest.mark.parametrize(
    ("command", "events"),
    [(["sleep", "170"], [lease.Blocked()]), (["sh", "-c", "while :; do :; done"], [])],
)
def test_one_that_only_lacks_the_cpu_is_waited_for_and_not_taken_for_blocked(command, events):
    """No test can hold SIGKILL up for a process that is ready to run, so none is sent."""
    handle, heard = KeeperHandle.__new__(KeeperHandle), []
    handle.pid, handle._survivors, handle._on_event = os.getpid(), set(), heard.append
    with subprocess.Popen(command) as guest:
        try:
            state = b"(sleep) S" if events else b"(sh) R"
            until(lambda: state in processes.read(f"/proc/{guest.pid}/stat"))
            until(lambda: events or processes.cpu_seconds(guest.pid) > 0.02)
            with mock.patch.object(processes, "signal_descendants", return_value={guest.pid: True}):
                handle._kill_survivors(after_seconds=1)
                handle._kill_survivors(after_seconds=1)
        finally:
            guest.send_signal(signal.SIGKILL)
    assert heard == events
