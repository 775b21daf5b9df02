"""The demo's terminal: the story scrolls, and the GPUs and jobs stay live beneath it."""

import time
from collections.abc import Mapping, Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from sublet.contracts.gpus import Gpu
from sublet.contracts.jobs import Job
from sublet_cli.render.tables import state, table


class Screen:
    def __init__(self) -> None:
        self._console = Console(highlight=False, soft_wrap=not Console().is_terminal)
        self.live = Live(console=self._console, auto_refresh=False)
        self._began = time.monotonic()

    def say(self, text: str, style: str = "") -> None:
        elapsed = f"{time.monotonic() - self._began:4.1f}s  "
        self._console.print(Text.assemble((elapsed, "dim"), (text, style)))

    def print(self, text: str, style: str = "") -> None:
        self._console.print(Text(text, style))

    def draw(self, gpus: Sequence[Gpu], jobs: Sequence[Job], progress: Mapping[str, str]) -> None:
        gpu_rows = (
            [gpu.index, f"{(gpu.memory_used_bytes or 0) / 2**30:.0f} GiB", state(gpu.state), gpu.reason]
            for gpu in gpus
        )
        parts: list[RenderableType] = [
            Text(),
            table(["SIMULATED GPU", "MEMORY", "STATE", "REASON"], gpu_rows),
        ]
        job_rows = []
        for job in jobs:
            ran_on = " then ".join(str(it.gpus[0]) for it in job.attempts)
            job_rows.append([job.id, job.name, state(job.state), ran_on or None, progress.get(job.id)])
        if jobs:
            parts += [Text(), table(["JOB", "NAME", "STATE", "GPU", "OUTPUT"], job_rows)]
        self.live.update(Group(*parts), refresh=True)
