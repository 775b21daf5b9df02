"""The trial: an inner node lends the GPU to a guest that fills it, and an unchanged owner then takes all of it.

This process and all that it starts are one guest of the outer node. The inner node has a home of its own, so that its
CUDA hold catches only the trial's programs.
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

import sublet
from sublet import simulated
from sublet.config.schema import Config
from sublet.contracts.cli_output import Check
from sublet.contracts.gpus import Gpu, HoldCoverage
from sublet.errors import SubletError
from sublet.host import paths, processes
from sublet.units import format_duration, format_size
from sublet_admin.selftest import node, programs
from sublet_admin.selftest.measurements import Measurements
from sublet_admin.selftest.report import Findings
from sublet_sensor.drivers.interface import Unreadable

PLAN_FILE, FINDINGS_FILE = "plan.json", "findings.json"
_ROUNDS = 20
_ROUNDS_WITHOUT_HOLD = 3
_STEP_SECONDS = 45
# A measurement is begun only if this much time is left.
_MEASUREMENT_SECONDS = 20
_REPORT_IT = "do not lend on this machine, and report this with the JSON file"


class Plan(Struct, frozen=True):
    config: Config
    gpu: Gpu
    # By the monotonic clock.
    deadline: float


class Trial:
    def __init__(self, folder: Path, plan: Plan, findings: Findings, save: Callable[[], None]) -> None:
        self._gpu, self._findings, self._save = plan.gpu, findings, save
        self._deadline = plan.deadline
        outer, inner = Path(plan.config.node.directory), folder / "inner"
        (inner / "node").mkdir(parents=True)
        if plan.gpu.simulated:
            (inner / "node" / paths.SIMULATED_DIR).symlink_to(outer / paths.SIMULATED_DIR)
        # An owner with these variables misses the inner node's hold.
        self._unheld = {"HOME": str(folder), simulated.FOLDER_VARIABLE: str(outer / paths.SIMULATED_DIR)}
        os.environ.pop("XDG_RUNTIME_DIR", None)
        os.environ["HOME"], os.environ["CUDA_VISIBLE_DEVICES"] = str(inner), plan.gpu.uuid
        os.environ[simulated.FOLDER_VARIABLE] = str(inner / "node" / paths.SIMULATED_DIR)
        own = replace(
            plan.config.node, directory=str(inner / "node"), containment="subreaper", gpus=(plan.gpu.uuid,)
        )
        self._config = replace(
            plan.config,
            node=own,
            harvest=replace(plan.config.harvest, idle_window=0, pin="uuid"),
            health=replace(plan.config.health, directory=own.directory),
        )
        self._measurements = Measurements(self._config, plan.gpu, findings.measurements, inner)

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            inner = await self._start_node(stack)
            self._check_hold(self._gpu.cuda_hold or HoldCoverage())
            results = [await self._round(inner, number, {}) for number in range(_ROUNDS)]
            self._check_owner(results)
            await self._measure("without the hold", partial(self._rounds_without_hold, inner))
        for step in self._measurements.steps():
            await self._measure(step.__name__.replace("_", " "), step)

    async def _measure(self, name: str, step: Callable[[], Awaitable[None]]) -> None:
        print(f"measuring {name}", flush=True)
        try:
            if self._deadline - time.monotonic() < _MEASUREMENT_SECONDS:
                raise SubletError("there was no time left")
            await step()
        except (SubletError, Unreadable) as error:
            self._note(Check("measurement", "warn", f"{name}: {error}"))
        self._save()

    async def _rounds_without_hold(self, inner: node.ScratchNode) -> None:
        results = [await self._round(inner, _ROUNDS + it, self._unheld) for it in range(_ROUNDS_WITHOUT_HOLD)]
        failures = sum(not it["allocated"] for it in results)
        self._findings.measurements["without_hold"] = {"owners": len(results), "out_of_memory": failures}

    def _note(self, check: Check) -> None:
        self._findings.checks.append(check)
        self._save()

    async def _start_node(self, stack: AsyncExitStack) -> node.ScratchNode:
        """Start the inner node with the sandbox, or without it if it does not work here."""
        roots = {
            sys.prefix,
            sys.base_prefix,
            *(str(Path(it or "").parents[n]) for it, n in ((sublet.__file__, 1), (__file__, 2))),
        }
        libraries = filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
        guests = replace(
            self._config.guests, sandbox=True, readable=(*self._config.guests.readable, *roots, *libraries)
        )
        try:
            async with AsyncExitStack() as sandboxed:
                inner = await sandboxed.enter_async_context(
                    node.running(replace(self._config, guests=guests))
                )
                await inner.end((await self._start_guest(inner))[0])
                self._note(Check("sandbox", "ok", "a guest used the GPU from inside it"))
                await stack.enter_async_context(sandboxed.pop_all())
                return inner
        except SubletError as error:
            problem, _, fix = str(error).partition("; ")
            self._note(
                Check("sandbox", "warn", f"{problem}; a fleet needs it, and sublet up does not", fix or None)
            )
        return await stack.enter_async_context(node.running(self._config))

    async def _start_guest(self, inner: node.ScratchNode) -> tuple[str, int]:
        """Have a guest fill the GPU. Returns its lease's id, and how much it took."""

        async def is_lendable() -> bool:
            return any(
                it.uuid == self._gpu.uuid and it.state == "harvestable" and it.cuda_hold
                for it in await inner.gpus()
            )

        async def first_line() -> str | None:
            lease = await inner.lease(lease_id)
            lines = [
                it
                for it in lease.output.splitlines(keepends=True)
                if it.startswith("{") and it.endswith("\n")
            ]
            if not lines and lease.status != "running":
                raise SubletError(
                    f"the test's guest ended: {' '.join([lease.detail, *lease.output.splitlines()[-1:]])}"
                )
            return lines[0] if lines else None

        if not await node.until(is_lendable, _STEP_SECONDS):
            reason = next(
                (it.reason for it in await inner.gpus() if it.uuid == self._gpu.uuid), "it is not listed"
            )
            raise SubletError(f"the GPU did not become free again: {reason}")
        lease_id = await inner.start(
            programs.command(self._gpu.simulated, "fill"), self._gpu.index, 2 * _STEP_SECONDS
        )
        said = json.loads(await node.until(first_line, _STEP_SECONDS) or '{"error": "it hangs"}')
        if "error" in said:
            raise SubletError(f"the test's guest cannot use the GPU: {said['error']}")
        return lease_id, said["filled_bytes"]

    async def _run_owner(self, size_bytes: int, variables: dict[str, str]) -> dict[str, Any]:
        async with self._measurements.program("own", size_bytes, variables=variables) as (
            owner,
            said,
        ):
            await owner.wait()
            return said

    async def _round(self, inner: node.ScratchNode, number: int, variables: dict[str, str]) -> dict[str, Any]:
        print(f"round {number + 1} of {_ROUNDS + _ROUNDS_WITHOUT_HOLD}", flush=True)
        lease_id, size_bytes = await self._start_guest(inner)
        if number == 0:
            self._check_listed()
        if (lease := await inner.lease(lease_id)).status != "running":
            raise SubletError(f"the test's guest ended before its owner came: {lease.detail}")
        result = await self._run_owner(size_bytes, variables)
        await inner.end(lease_id)  # an owner that failed at once may have gone unseen
        return result | {"size_bytes": size_bytes}

    def _check_hold(self, coverage: HoldCoverage) -> None:
        self._findings.measurements["cuinit_opens_hold_file"] = (
            True if coverage.covers else False if "does not open" in (coverage.problem or "") else None
        )
        if coverage.covers:
            self._note(Check("CUDA hold", "ok", f"covers {coverage.covers}"))
        else:
            self._note(
                Check(
                    "CUDA hold",
                    "fail",
                    coverage.problem or "",
                    "until it works, owners must use sublet claim",
                )
            )

    def _check_listed(self) -> None:
        listed = self._measurements.listed_pids()
        if listed and all(os.getpid() in processes.ancestors(pid) for pid in listed):
            self._note(Check("guests' PIDs", "ok", "the driver lists them as this machine numbers them"))
        else:
            detail = (
                f"the driver lists {listed or 'nothing'} for a guest, so guests cannot be told from owners"
            )
            self._note(Check("guests' PIDs", "fail", detail, "run Sublet in the host's PID namespace"))

    def _check_owner(self, results: list[dict[str, Any]]) -> None:
        waits, good = [it["start_seconds"] for it in results], sum(it["allocated"] for it in results)
        size_bytes = min(it["size_bytes"] for it in results)
        self._findings.measurements["with_hold"] = {
            "owners": len(results),
            "out_of_memory": len(results) - good,
            "size_bytes": size_bytes,
            "cuinit_seconds": waits,
        }
        detail = (
            f"{good} of {len(results)} got {format_size(size_bytes)} at once; "
            f"starting CUDA took {format_duration(median(waits))}, and {format_duration(max(waits))} at most"
        )
        passed, self._findings.all_checked = good == len(results), True
        self._note(
            Check("unchanged owners", "ok" if passed else "fail", detail, None if passed else _REPORT_IT)
        )


def main(folder: Path) -> int:
    findings = Findings()
    plan = msgspec.json.decode((folder / PLAN_FILE).read_bytes(), type=Plan)

    def save() -> None:
        paths.write_atomically(folder / FINDINGS_FILE, msgspec.json.encode(findings))

    try:
        asyncio.run(Trial(folder, plan, findings, save).run())
    except SubletError as error:
        print(error, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
