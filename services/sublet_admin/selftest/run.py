"""Runs the trial as the guest of a node of its own, so that a real owner evicts all of it like any other guest."""

import asyncio
import os
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from sublet import __version__, console
from sublet.config import load
from sublet.config.schema import Config
from sublet.contracts.cli_output import Check
from sublet.contracts.control_api import DirectLease
from sublet.contracts.gpus import Gpu
from sublet.errors import SubletError
from sublet_admin.selftest import node, trial
from sublet_admin.selftest.report import Findings, SelftestReport
from sublet_supervisor import visible_gpus

_IDLE_WINDOW_SECONDS = 1
_FIND_IDLE_SECONDS = 5
_TEST_HOLD_SECONDS = 45
_LONGEST_SECONDS = 170


def _settings(file: Path | None, simulate: int | None, folder: Path) -> Config:
    """The machine's own settings, where they bear on lending, for a node that touches nothing of the real one's."""
    flags = {
        "node.simulate": simulate,
        **dict.fromkeys(["node.directory", "health.directory"], str(folder / "node")),
        **dict.fromkeys(["harvest.enabled", "harvest.allow_exec"], True),
        "harvest.idle_window": _IDLE_WINDOW_SECONDS,
        "harvest.idle_rule": "empty",
        "harvest.max_lease_ttl": _LONGEST_SECONDS,
        **dict.fromkeys(["harvest.evict_grace", "harvest.stop_grace"], 0),
        **dict.fromkeys(["health.pulse", "health.require_pulse", "guests.sandbox"], False),
        "guests.cpu_priority": "low",
        "metrics_host": "127.0.0.1",
        **dict.fromkeys(["ports.sensor", "ports.executor"], 0),
    }
    config, replace = load.load(file, flags=flags, say=console.note), msgspec.structs.replace
    config = visible_gpus.limited_to(config, os.environ.get("CUDA_VISIBLE_DEVICES"))
    guests = replace(config.guests, allow_commands=None, writable=(), cpus_per_gpu=None, mem_per_gpu=None)
    return replace(
        config,
        auth_token="",
        auth_token_file=None,
        guest_user=None,
        guest_users={},
        guests=guests,
        node=replace(config.node, users=None),
        harvest=replace(config.harvest, owners=None),
        checkpoints=replace(config.checkpoints, scratch=None, shared=None),
    )


async def _idle_gpu(outer: node.ScratchNode) -> Gpu:
    async def find() -> Gpu | None:
        return next((it for it in await outer.gpus() if it.state == "harvestable" and it.cuda_hold), None)

    async def has_tested_its_hold() -> bool:
        return any(it.cuda_hold for it in await outer.gpus())

    if not await node.until(has_tested_its_hold, _TEST_HOLD_SECONDS):
        raise SubletError(f"the driver did not start in {_TEST_HOLD_SECONDS} s; check nvidia-smi")
    if gpu := await node.until(find, _FIND_IDLE_SECONDS):
        return gpu
    reasons = "; ".join(f"GPU {it.index}: {it.reason}" for it in await outer.gpus())
    raise SubletError(f"no GPU is free ({reasons}); run this when one is idle and no Sublet lends it")


async def run(file: Path | None, simulate: int | None) -> SelftestReport:
    began, line = time.monotonic(), console.StatusLine()
    deadline = began + _LONGEST_SECONDS
    with tempfile.TemporaryDirectory(prefix="sublet-selftest-") as name:
        folder = Path(name)
        config = _settings(file, simulate, folder)
        async with node.running(config, holds_all_users=True) as outer:
            gpu = await _idle_gpu(outer)
            (folder / trial.PLAN_FILE).write_bytes(msgspec.json.encode(trial.Plan(config, gpu, deadline)))
            command = sys.executable, "-P", "-m", trial.__name__, str(folder)
            lease_id = await outer.start(command, gpu.index, deadline - time.monotonic())
            while (lease := await outer.lease(lease_id)).status == "running":
                line.set(f"Testing GPU {gpu.index}: {(lease.output.splitlines() or ['starting'])[-1]}")
                await asyncio.sleep(0.2)
            line.clear()
        found = folder / trial.FINDINGS_FILE
        findings = msgspec.json.decode(found.read_bytes(), type=Findings) if found.exists() else Findings()
    checks = (*findings.checks, *_how_it_ended(lease, findings.all_checked))
    failed = any(it.status == "fail" for it in checks)
    return SelftestReport(
        verdict="interrupted" if lease.reason == "owner_resumed" else "failed" if failed else "passed",
        simulated=gpu.simulated,
        version=__version__,
        kernel=os.uname().release,
        gpu_model=gpu.model,
        seconds=time.monotonic() - began,
        checks=checks,
        measurements=findings.measurements,
    )


def _how_it_ended(lease: DirectLease, all_checked: bool) -> list[Check]:
    if lease.exit_code == 0:
        return []
    if lease.reason == "owner_resumed":
        return [Check("finished", "warn", lease.detail, "run it again when the GPU is idle")]
    detail = ": ".join([lease.detail, *lease.output.splitlines()[-1:]])
    return [Check("finished", "warn" if all_checked else "fail", detail, "report this, with the JSON file")]
