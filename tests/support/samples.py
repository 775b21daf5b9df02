"""Ready-made values for tests of the deciding code."""

import json

from sublet.config.schema import Harvest
from sublet.contracts import features
from sublet.contracts.base import Now
from sublet.contracts.gpus import Gpu, NodeReport
from sublet.contracts.jobs import Job
from sublet.contracts.leases import ExecutorStatus, Grant, Launch, LeaseEnded
from sublet.contracts.sensor_link import Reading
from sublet_executor.core import lease
from sublet_scheduler.jobs import admission

GIB = 2**30
DEV = 5
TRACE = f"00-{'a' * 32}-{'b' * 16}-01"


def at(clock):
    return Now(clock, 1_000_000 + clock)


def lease_rules(**changes):
    usual = {
        "lending": True,
        "idle_window_seconds": 5,
        "max_lease_ttl_seconds": 100,
        "renew": True,
        "evict_grace_seconds": 0,
        "stop_grace_seconds": 10,
        "stuck_after_seconds": 45,
    }
    return lease.LeaseRules(**usual | changes)


def idle_rules(**changes):
    return Harvest(**{"idle_window": 5, "display_programs": ("Xorg",), "quiet_headroom": 0} | changes)


def gpu(index, **changes):
    usual = {
        "node": "n1",
        "uuid": f"GPU-{index}",
        "state": "harvestable",
        "reason": "ready to lend",
        "model": "NVIDIA H100",
        "memory_total_bytes": 80 * GIB,
        "lendable_memory_bytes": 80 * GIB,
        "idle_seconds": 100,
        "lendable_in_seconds": 0,
    }
    return Gpu(index=index, **usual | changes)


def reading(index, read_at, count=2, **changes):
    return Reading(**{"gpu": gpu(index), "gpu_count": count, "read_at": read_at, "readable": True} | changes)


def grant(lease_id="a", gpus=(0,), epoch=1, **changes):
    launch = Launch(job_id="7", attempt=1, user="alice", command=("true",))
    usual = {"launch": launch, "start_id": "boot", "node_clock": 10, "duration_seconds": 100}
    return Grant(epoch, lease_id=lease_id, gpus=tuple(f"GPU-{index}" for index in gpus), **usual | changes)


def report(gpus, clock=0):
    return NodeReport(tuple(gpus), "sensor", 1, clock)


def status(clock=0, **changes):
    usual = {"start_id": "boot", "pid": 2, "lending": True, "renews": True, "max_lease_ttl_seconds": 1800}
    return ExecutorStatus(node_clock=clock, **{"features": features.KNOWN} | usual | changes)


def outcome(lease_id, status="released", reason="exited", exit_code=0, clock=0, ran=100):
    times = {"node_clock": clock, "ended_at": at(clock).wall, "started_at": ran and at(clock - ran).wall}
    return LeaseEnded(
        lease_id=lease_id, status=status, reason=reason, detail=reason, exit_code=exit_code, **times
    )


def admitted(job_id, data):
    return admission.admit(
        Job(id=job_id, user="alice", state="queued", submitted_at=0, traceparent=TRACE), data
    )


def body(**fields):
    return json.dumps({"command": ["true"]} | fields).encode()
