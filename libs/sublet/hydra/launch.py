"""Runs a batch of a Hydra sweep as one array. Each run's output folder is a kept folder, which is fetched when it ends."""

import logging
import os
import pickle
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, flag_override

from sublet import pickled_calls
from sublet.client.sync import Client
from sublet.contracts.job_spec import GUEST_VARIABLES
from sublet.contracts.jobs import Job
from sublet.errors import SubletError
from sublet.hydra import protocol
from sublet.hydra.output_folder import OutputFolder
from sublet.jobspec import job_options

log = logging.getLogger(__name__)

# The launcher makes the array and names its kept folders. A key would return an earlier sweep's job.
_RESERVED = ("array", "each_line", "grid", "keep", "key")
_OPTIONS = [it for it in job_options.JobOptions.__annotations__ if it not in _RESERVED]
_NUMBER = re.compile(r"\d[\w.]*")
_FROM_VARIABLE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?(\w+)""")


class SweepError(SubletError, CompactHydraException):
    """Hydra prints this with no traceback."""


def launch(
    context: HydraContext,
    function: TaskFunction,
    config: DictConfig,
    settings: Mapping[str, Any],
    overrides: Sequence[Sequence[str]],
    first_number: int,
) -> list[JobReturn]:
    setup_globals()
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    options = {name: value for name, value in settings.items() if value is not None}
    try:
        job_options.check_names(options, [*_OPTIONS, "python", "array_parallelism"])
    except TypeError as error:
        raise SweepError(f"hydra.launcher: {error}") from None
    if not overrides:
        return []
    runs = [_compose(context, config, it, number) for number, it in enumerate(overrides, first_number)]
    folders = {it: OutputFolder(it) for it in {protocol.output_folder(run) for run in runs}}
    calls = Path(config.hydra.sweep.dir, f"calls-{os.urandom(8).hex()}").resolve()
    try:
        with Client() as client:
            shared = pickled_calls.dumps((context, function, Singleton.get_state()))
            array = _submit(client, runs, shared, {"name": config.hydra.job.name} | options, calls)
            try:
                log.info(f"Launching {len(runs)} jobs on Sublet, as array {array}")
                for index, run in enumerate(runs, 1):
                    words = " ".join(filter_overrides(overrides[index - 1]))
                    log.info(f"\t#{run.hydra.job.num} : {words} (job {array}_{index})")
                returns = [
                    _follow(client, f"{array}_{index}", run, folders[protocol.output_folder(run)])
                    for index, run in enumerate(runs, 1)
                ]
            except KeyboardInterrupt:
                client.cancel(array, reason="its sweep was interrupted")
                log.info(
                    f"Cancelled array {array}. For the files that its jobs saved, run: sublet get {array}"
                )
                raise
    except SubletError as error:
        raise SweepError(str(error)) from None
    shutil.rmtree(calls, ignore_errors=True)
    return returns


def _compose(context: HydraContext, config: DictConfig, overrides: Sequence[str], number: int) -> DictConfig:
    """One run's config. It is composed here, so that editing the config files changes no run that is waiting."""
    run = context.config_loader.load_sweep_config(config, list(overrides))
    run.hydra.job.id = run.hydra.job.num = number
    current = HydraConfig.instance().cfg
    try:
        HydraConfig.instance().set_config(run)  # for ${hydra:...} in the folders' names
        top, subdir = os.path.realpath(str(run.hydra.sweep.dir)), str(run.hydra.sweep.subdir)
    finally:
        HydraConfig.instance().cfg = current
    with flag_override(run.hydra, "readonly", False):
        run.hydra.sweep.dir, run.hydra.sweep.subdir = top, subdir
    return run


def _submit(
    client: Client, runs: list[DictConfig], shared: bytes, options: dict[str, Any], calls: Path
) -> str:
    command = [pickled_calls.interpreter(options.pop("python", None), options), "-m", "sublet.hydra.run"]
    limit = options.pop("array_parallelism", None)
    # Hydra reads a typed 30 as a number. These options take the text, as their flags do.
    own = options["env"] = {
        name: it if it is None else str(it) for name, it in options.get("env", {}).items()
    }
    options |= {name: str(options[name]) for name in options.keys() & {"time", "name", "gpu_model"}}
    cwd = job_options.build(command, cast(job_options.JobOptions, options)).cwd or "/"
    folders = [protocol.output_folder(it) for it in runs]
    options["array"] = f"1-{len(runs)}" + (f"%{limit}" if limit else "")
    if _can_keep(folders, cwd):
        options |= {"each_line": [str(it.relative_to(cwd)) for it in folders], "keep": "{}"}
    sent = pickled_calls.send([pickled_calls.dumps(it) for it in runs], shared, calls, cwd)
    options["env"] = own | sent.env | _variables_in(runs, but=own)
    return client.submit(command, **options)


def _can_keep(folders: list[Path], cwd: str) -> bool:
    """A kept folder must be inside the working folder, and belong to one job."""
    inside = all(Path(cwd) in it.parents and str(it).isprintable() and str(it)[-1] != " " for it in folders)
    return inside and not any(second.is_relative_to(first) for first, second in pairwise(sorted(folders)))


def _variables_in(runs: list[DictConfig], but: Collection[str]) -> dict[str, str]:
    """This shell's values of the variables that the configs read with ${oc.env:NAME}."""
    names = {name for it in runs for name in _FROM_VARIABLE.findall(str(OmegaConf.to_container(it)))}
    names -= {*but, *GUEST_VARIABLES}
    return {protocol.SHELL_PREFIX + name: os.environ[name] for name in names & os.environ.keys()}


def _is_news(reason: str, last: str) -> bool:
    """A reason may count down the seconds, which is not worth a line for each."""
    return bool(reason) and _NUMBER.sub("", reason) != _NUMBER.sub("", last)


def _follow(client: Client, job_id: str, run: DictConfig, folder: OutputFolder) -> JobReturn:
    """Print a job's output until it ends, and then fetch its files and its result."""
    reason = ""
    for item in client.watch(job_id):
        if not isinstance(item, Job):
            print(item.text, end="", file=sys.stdout if item.stream == "stdout" else sys.stderr, flush=True)
        elif (job := item).state == "queued" and _is_news(job.reason, reason):
            log.info(f"Job {job_id}: {(reason := job.reason)}")
    try:
        if job.state != "succeeded":
            with suppress(SubletError, OSError):
                folder.fetch(client, job)
            raise SubletError(f"it is {job.state}: {job.reason}; see: sublet logs {job_id}")
        with tempfile.TemporaryDirectory() as scratch:
            pickled_calls.fetch(client, job, protocol.RESULT, result := Path(scratch, "result"))
            ended: protocol.Ended = pickle.loads(result.read_bytes())
        if ended.has_files or job.sync:
            folder.fetch(client, job)
    except (SubletError, OSError) as error:
        kept = f"; its files are kept, see: sublet get {job_id}" if job.snapshot else ""
        problem = SweepError(f"run #{run.hydra.job.num} (job {job_id}) gave no result: {error}{kept}")
        return JobReturn(list(run.hydra.overrides.task), status=JobStatus.FAILED, _return_value=problem)
    return ended.returned
