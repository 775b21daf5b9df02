"""The flags that describe a job, and how they combine with a job file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

from cyclopts import Parameter

from sublet.contracts.job_spec import Pin
from sublet.errors import SubletError
from sublet.jobspec import job_file, layout, variables
from sublet.jobspec.job_options import JobOptions
from sublet_cli import piped_input
from sublet_cli.commands import sweep_flags

_Count = Annotated[str | None, Parameter(metavar="N")]


@Parameter(name="*")
@dataclass(kw_only=True)
class JobFlags:
    # A flag becomes the option, or the layout's key, of the same name. `job` converts the few that differ.
    file: Annotated[Path | None, Parameter(metavar="FILE")] = None
    "A job file, in TOML or JSON. Flags and a command given here override it."
    gpus: int | None = None
    "How many GPUs, all on one node. Default: 1. With --ranks, how many ranks have one."
    gpu_memory: Annotated[str | None, Parameter(metavar="SIZE")] = None
    "Free memory that each GPU must have, like 16GiB. An empty card has all that it is sold with."
    gpu_model: str | None = None
    "Part of the model's name, like H100."
    node: Annotated[list[str] | None, Parameter(metavar="NAMES")] = None
    "Run only on these nodes, like gpu1,gpu2 or gpu[1-4]. May be repeated."
    exclude: Annotated[list[str] | None, Parameter(metavar="NAMES")] = None
    "Never run on these nodes. May be repeated."
    cpus: float | None = None
    "A cap on the host's cores. Default: what the node gives with each GPU."
    mem: Annotated[str | None, Parameter(metavar="SIZE")] = None
    "A cap on the host's memory, like 32GiB. Default: what the node gives with each GPU."
    time: Annotated[str | None, Parameter(metavar="DURATION")] = None
    "Stop an attempt after this long, like 90s, 2h, 1:30:00, or 1-12 for a day and 12 hours."
    name: str | None = None
    "A name to know the job by."
    cwd: Path | None = None
    "The working folder, if not this one."
    sync: Annotated[Path | None, Parameter(metavar="DIR")] = None
    "Send this folder as it is now, and run each attempt in a copy of it. It heeds .gitignore and .subletignore."
    keep: Annotated[list[str] | None, Parameter(metavar="FOLDER")] = None
    "Save this folder as the job runs, restore it after an eviction, and keep it for sublet get. May be repeated."
    env: Annotated[list[str] | None, Parameter(metavar="NAME[=VALUE]")] = None
    "Set a variable, or pass on yours by its name alone, or by a pattern like 'WANDB_*'. May be repeated."
    env_file: Annotated[list[Path] | None, Parameter(metavar="FILE")] = None
    "Set the variables in this file of NAME=VALUE lines. May be repeated."
    stdin: Annotated[str | None, Parameter(metavar="FILE", allow_leading_hyphen=True)] = None
    "The job's standard input, up to 64 KiB. With -, wait for the end of yours. Default: what is piped in."
    setup: Annotated[str | None, Parameter(metavar="COMMAND")] = None
    "Run this first, like 'uv sync', and give the job what it installs. Each node caches it."
    image: Annotated[str | None, Parameter(metavar="REF")] = None
    "Run in this image: docker://NAME, an OCI archive or a SIF."
    retries: int | None = None
    "Run it again this many times if it fails. Evictions never count."
    no_requeue: bool = False
    "Fail rather than run again after an eviction."
    pin: Pin | None = None
    "How CUDA_VISIBLE_DEVICES names the GPUs. Default: the node's harvest.pin, which is index."
    array: Annotated[str | None, Parameter(metavar="RANGE")] = None
    "A task for each index, like 1-500, or 1-500%20 for 20 at once. An argument that is {} becomes the index."
    each_line: Annotated[Path | None, Parameter(metavar="FILE")] = None
    "A task for each line. An argument that is {} becomes the line."
    grid: Annotated[list[str] | None, Parameter(metavar="NAME=A,B")] = None
    "A task for each combination of values, in which {NAME} becomes the value. Repeat it for each name."
    max_fails: int | None = None
    "Cancel the rest of the array when more tasks than this have failed."
    after: Annotated[list[str] | None, Parameter(metavar="JOB")] = None
    "Wait until this job has succeeded, and be cancelled if it does not. May be repeated."
    priority: Annotated[int | None, Parameter(allow_leading_hyphen=True)] = None
    "Among your own jobs, the higher goes first. Default: 0."
    key: str | None = None
    "Submitting again with the same key gives the first job, and no new one."
    notify: Annotated[list[str] | None, Parameter(metavar="mail|ADDRESS|URL")] = None
    "When the job or array ends, send mail to you or to an address, or call a webhook. May be repeated."
    ranks: _Count = None
    "Run the command this many times, on as many nodes as it takes."
    cores_per_rank: _Count = None
    "Cores to reserve for each rank. Default: 1."
    gpus_per_rank: _Count = None
    "GPUs for each rank. Default: one, for the first rank only."
    ranks_per_node: _Count = None
    "The most ranks on one node."
    mpi: bool = False
    "Start the ranks with Open MPI's mpirun."
    see_all_gpus: bool = False
    "Show each rank all the job's GPUs on its node, for scripts that pick theirs by LOCAL_RANK."

    def job(self, command: tuple[str, ...]) -> tuple[list[str], JobOptions]:
        """The command and the options that these flags and the job file describe together."""
        given = {name: it for name, it in vars(self).items() if it is not None and it is not False}
        file = given.pop("file", None)
        if not file and len(command) == 1 and command[0].lower().endswith((".toml", ".json")):
            file, command = Path(command[0]), ()
        written, from_file = job_file.read(file) if file else ([], JobOptions())
        given["env"] = (
            variables.resolve(from_file.get("env") or {})
            | variables.read_files(given.pop("env_file", ()))
            | variables.resolve(variables.from_words(self.env or ()))
        )
        if self.each_line:
            given["each_line"] = job_file.read_lines(self.each_line)
        if self.grid:
            given["grid"] = {**(from_file.get("grid") or {}), **sweep_flags.grid(self.grid)}
        if self.after:
            given["after"] = [word.strip() for words in self.after for word in words.split(",")]
        if given.pop("no_requeue", False):
            given["requeue"] = False
        options: dict[str, Any] = {**from_file}
        if given.keys() & (layout.KEYS - {"gpus"}) or "layout" in options:
            changes = {name: given.pop(name) for name in [*given] if name in layout.KEYS}
            before = {"gpus": options.pop("gpus")} if "gpus" in options else {}
            options["layout"] = layout.override(options.get("layout") or before, changes)
        options |= given
        if file and not (command or written):
            raise SubletError(f'{file} has no command; add one, like command = ["python", "train.py"]')
        words = list(command) or written
        if self.stdin:
            options["stdin"] = piped_input.take_all() if self.stdin == "-" else Path(self.stdin)
        elif words and "stdin" not in options:
            named = filter(None, (file, self.each_line, *(self.env_file or ())))
            options["stdin"] = None if any(map(piped_input.is_stdin, named)) else piped_input.take()
        sweep_flags.warn_of_placeholders(words, options)
        return words, cast(JobOptions, options)
