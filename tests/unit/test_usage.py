"""What an attempt used and its last lines of stderr, from the node's readings to the text of `sublet job`."""

import os
import subprocess
import sys

import msgspec
import pytest
from msgspec.structs import replace

from sublet.contracts import scheduler_api
from sublet.contracts.base import encode
from sublet.contracts.lease_usage import MAX_STDERR_TAIL_CHARACTERS, Caps, Usage
from sublet.contracts.leases import LeaseEvent, LeaseReturned
from sublet.contracts.rpc import PAGE_BYTES
from sublet.jobspec.layout import MAX_NODES
from sublet_cli.render import by_type
from sublet_executor.core import stderr_tail
from sublet_executor.core.gpu_use import GpuTally
from sublet_executor.guests.guest_cgroups import GuestCgroups
from sublet_executor.guests.output import Output
from sublet_executor.guests.resident_memory import ResidentMemory
from tests.support.samples import GIB, gpu, outcome, reading, status
from tests.support.scheduler import StoringScheduler

MIB = 2**20
FAILED = ("failed", "exited", 1)
USED = Usage(
    gpu_utilization_pct=80,
    peak_gpu_memory_bytes=3 * GIB,
    peak_host_memory_bytes=GIB,
    caps=Caps(cpus=1.5, memory_bytes=2 * GIB, processes=4096),
)


def busy(at, pct, memory_bytes=GIB, index=0, **changes):
    usual = {"gpu": gpu(index, utilization_pct=pct), "guests": ("a",), "guests_memory_bytes": memory_bytes}
    return reading(index, at, **usual | changes)


def tallied(*readings, gpus=1):
    tally = GpuTally("a", [f"GPU-{index}" for index in range(gpus)], since=0)
    for it in readings:
        tally.add(it)
        tally.add(it)
    return tally.utilization_pct, tally.peak_memory_bytes


@pytest.mark.parametrize(
    ("readings", "figures"),
    [
        pytest.param([], (None, None), id="no reading"),
        pytest.param([busy(-1, 100), busy(0, 100)], (None, None), id="from before it started"),
        pytest.param([busy(0.2, 0, 0, guests=())], (None, None), id="too brief to be called unused"),
        pytest.param([busy(0.2, 90)], (None, GIB), id="too brief for a mean"),
        pytest.param([busy(1, 100, 0, guests=())], (0, 0), id="a counter that another program left"),
        pytest.param([busy(1, 100, 5 * GIB), busy(1.25, 0)], (80, 5 * GIB), id="weighted by time"),
        pytest.param([busy(1, 100), busy(30, 0)], (50, GIB), id="a stall of the driver"),
        pytest.param([busy(1, 10), busy(2, 100, 9 * GIB, owner="PID 1")], (10, GIB), id="an owner"),
        pytest.param([busy(1, None), busy(2, 50, readable=False)], (None, None), id="failed readings"),
        pytest.param([busy(1, 40, None)], (40, None), id="no memory for each process"),
        pytest.param([busy(1, 255)], (100, GIB), id="a figure out of range"),
    ],
)
def test_the_use_of_a_gpu(readings, figures):
    assert tallied(*readings) == figures


def test_several_gpus_give_their_mean_and_the_fullest():
    unused = busy(1, 0, 0, index=1, guests=())
    assert tallied(busy(1, 100, 2 * GIB), unused, gpus=2) == (50, 2 * GIB)
    assert tallied(busy(1, 0, 0, guests=()), gpus=2) == (None, None)


@pytest.mark.parametrize(
    ("written", "lines"),
    [
        (b"", ""),
        (b"\n".join(b"%d" % it for it in range(50)), "\n".join(map(str, range(40, 50)))),
        (b"  File x\r\n\r\nError\r\n", "  File x\nError"),
        (b" 10%\r 50%\r 70%\r\n\x1b[31mError\x1b[0m", " 70%\nError"),
        (b"\xff\x00", "\ufffd\x00"),
        (b"x" * 9000 + b"end", "..." + "x" * (MAX_STDERR_TAIL_CHARACTERS - 6) + "end"),
    ],
    ids=range(6),
)
def test_a_failures_last_lines_are_as_a_terminal_left_them(written, lines):
    failure = outcome("a", *FAILED)
    sent = replace(failure, stderr_tail=stderr_tail.of(failure, written))
    assert msgspec.json.decode(encode(sent), type=LeaseEvent).stderr_tail == lines


def test_only_a_failure_has_last_lines():
    ends = [("released", "exited"), ("preempted", "owner_resumed"), ("expired", "time_limit")]
    assert [stderr_tail.of(outcome("a", *it), b"x") for it in ends] == [None, None, "x"]


async def test_the_last_lines_outlast_the_cap_on_output():
    output = Output.kept_by(lambda _: None, 1024)
    for stream, data in (("stderr", b"x\n" * 20_000 + b"y" * 900), ("stdout", b"z" * 9000)):
        os.write(pipe := output.open_pipe(stream), data)
        os.close(pipe)
    output.finish(lambda: None)
    assert stderr_tail.of(outcome("a", *FAILED), output.last_errors) == "x\n" * 9 + "y" * 900


def test_what_forks_inherit_counts_once_and_what_each_process_adds_counts_for_it():
    program = """
import os
ended, running = os.pipe()
if os.fork() == 0:
    data = b"x" * 100 * 2**20
    if not any(os.fork() == 0 for _ in range(3)):
        os.write(1, b".")
        os.read(0, 1)
    own = b"y" * 20 * 2**20
    os.write(1, b".")
    os.close(running)
    os.read(ended, 1)
else:
    import select
    hung_up = select.poll()
    hung_up.register(0, select.POLLHUP)
    hung_up.poll()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", program], **pipes) as keeper:
        memory = ResidentMemory(keeper.pid, GuestCgroups(None, {}))
        assert keeper.stdout.read(4) == b"...."
        before = memory.measure()
        os.write(keeper.stdin.fileno(), b".")
        assert keeper.stdout.read(1) == b"."
        assert 155 * MIB < before < 200 * MIB
        assert 18 * MIB < memory.measure() - before < 30 * MIB


def ended(scheduler, part, *how, at=0, **more):
    result = replace(outcome(part.lease_id, *how, clock=at), **more)
    scheduler.hear(result, LeaseReturned(part.lease_id), node=part.node)


def shown(scheduler):
    return scheduler.ask().job(scheduler_api.GetJob("1")).jobs[0]


def start(scheduler):
    scheduler.wait(1)
    scheduler.beat()
    scheduler.take()
    return scheduler.state.jobs["1"].attempts[-1].leases


def test_a_running_attempt_shows_its_nodes_last_figures_without_a_write_to_the_journal():
    scheduler = StoringScheduler()
    scheduler.submit()
    (part,) = start(scheduler)
    assert shown(scheduler).attempts[0].usage is None
    scheduler.hear(status(scheduler.clock, usage={part.lease_id: USED}))
    assert (shown(scheduler).attempts[0].usage, scheduler.take().changes) == (USED, [])


def test_each_attempt_keeps_its_usage_and_the_latest_failure_its_lines():
    scheduler = StoringScheduler()
    scheduler.submit(retries=2)
    for lines in ("first", "second"):
        ended(scheduler, *start(scheduler), *FAILED, usage=USED, stderr_tail=lines)
    ended(scheduler, *start(scheduler))
    scheduler.take()
    scheduler.restart()
    kept = [(it.usage, it.stderr_tail) for it in shown(scheduler).attempts]
    assert kept == [(USED, None), (USED, "second"), (None, None)]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_an_attempt_on_two_nodes_has_the_usage_of_both_and_the_lines_of_the_first_to_fail(order):
    scheduler = StoringScheduler(n1=[gpu(0)], n2=[gpu(0, uuid="other")])
    scheduler.submit(layout={"ranks": 2, "gpus_per_rank": 1})
    parts = start(scheduler)
    other = Usage(gpu_utilization_pct=20, peak_host_memory_bytes=2 * GIB, caps=Caps(cpus=4))
    ends = [
        {"at": 1, "usage": USED, "stderr_tail": "the cause"},
        {"at": 2, "usage": other, "stderr_tail": "no peer"},
    ]
    for index in order:
        ended(scheduler, parts[index], *FAILED, **ends[index])
    (attempt,) = shown(scheduler).attempts
    assert attempt.usage == Usage(gpu_utilization_pct=50, peak_host_memory_bytes=2 * GIB, caps=Caps(cpus=4))
    assert [it.stderr_tail for it in (attempt, *(it.outcome for it in attempt.parts))] == [
        "the cause",
        None,
        None,
    ]


def test_a_failure_on_every_node_of_the_widest_job_still_fits_in_a_message():
    scheduler = StoringScheduler(**{f"n{it}": [gpu(0, uuid=f"GPU-{it}")] for it in range(MAX_NODES)})
    scheduler.submit(layout={"ranks": MAX_NODES, "gpus_per_rank": 1}, command=["x" * 120_000])
    *parts, _ = start(scheduler)
    for part in parts:
        ended(scheduler, part, *FAILED, usage=USED, stderr_tail="\0" * MAX_STDERR_TAIL_CHARACTERS)
    assert len(encode(scheduler.state.jobs["1"])) < PAGE_BYTES


def test_the_text_says_unknown_and_keeps_stderr_as_text(capsys):
    scheduler = StoringScheduler()
    scheduler.submit(retries=3)
    idle = Usage(gpu_utilization_pct=0, peak_gpu_memory_bytes=0, caps=Caps())
    for usage in (None, Usage(caps=Caps()), idle, USED):
        ended(scheduler, *start(scheduler), *FAILED, usage=usage, stderr_tail="[red]a\tb\n\x1b]0;c\x07")
    by_type.show(shown(scheduler))
    assert capsys.readouterr().out.splitlines()[-9:] == [
        "TRY  GPU USE  PEAK GPU MEMORY  PEAK HOST MEMORY  CAPS",
        "1    unknown  unknown          unknown           unknown",
        "2    unknown  unknown          unknown           none",
        "3    0%       0 B              unknown           none",
        "4    80%      3 GiB            1 GiB             1.5 cores, 2 GiB of host memory, 4096 processes",
        "",
        "the last lines of stderr, from try 4:",
        "  [red]a  b",
        "  \\x1b]0;c\\x07",
    ]
