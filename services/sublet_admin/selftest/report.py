"""The self-test's result."""

from typing import Literal

from msgspec import Struct

from sublet.contracts.base import Versioned
from sublet.contracts.cli_output import Check


class Findings(Struct):
    checks: list[Check] = []
    # Once this is set, only measurements are left, and they cannot fail the machine.
    all_checked: bool = False
    # docs/selftest.md lists them.
    measurements: dict[str, object] = {}


class SelftestReport(Versioned, frozen=True, kw_only=True):
    # `interrupted` means that the GPU's owner came back, which says nothing about the machine.
    verdict: Literal["passed", "failed", "interrupted"]
    simulated: bool
    version: str
    kernel: str
    gpu_model: str | None
    seconds: float
    checks: tuple[Check, ...]
    measurements: dict[str, object]
