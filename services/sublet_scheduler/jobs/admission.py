"""Admission: making a job from the body of a submission. A mistake makes a rejected job, which names the cause."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from sublet.contracts.base import DECODE_ERRORS, MAX_TEXT_CHARACTERS, encode
from sublet.contracts.job_spec import JobSpec, spec_values
from sublet.contracts.jobs import MAX_SUBMISSION_BYTES, MAX_SWEEP_BYTES, Job, Retry, Submission
from sublet.contracts.layouts import Layout
from sublet.formats.suggest import did_you_mean
from sublet.formats.text import decode_text
from sublet.jobspec import layout, node_names
from sublet.units import format_size
from sublet_scheduler.jobs import arrays, snapshots
from sublet_scheduler.jobs.lifecycle import reject

_ADVICE = 'send an object like {"command": ["python", "x.py"]}'

_decode = msgspec.json.Decoder(Submission).decode


def admit(job: Job, body: bytes) -> Job | Retry:
    """Fill in a blank job, which has only its id, user and time, from a submission."""
    try:
        body = decode_text(body).encode()
        has_lines = b'"each_line"' in body or b'"packed_lines"' in body
        _check_size(len(body), MAX_SWEEP_BYTES if has_lines else MAX_SUBMISSION_BYTES)
        asked = _decode(body)
        if has_lines:
            _check_size(len(encode(replace(asked, each_line=None, packed_lines=None))), MAX_SUBMISSION_BYTES)
        array, lines = arrays.admit(asked)
        fields = spec_values(asked, JobSpec) | {"ttl_seconds": asked.ttl_seconds or None}
        fields |= {"node": node_names.expand(asked.node), "exclude": node_names.expand(asked.exclude)}
        if asked.sync and not asked.sync.manifest:
            raise ValueError("`sync` names no manifest; send the folder with sublet submit or Client.send")
        return _holding_sent(replace(job, array=array, lines=lines, layout=_layout(asked), **fields))
    except msgspec.ValidationError as error:
        try:
            return msgspec.json.decode(body, type=Retry)
        except DECODE_ERRORS:
            return reject(job, f"the submission is not valid: {_with_advice(str(error)[:300])}")
    except DECODE_ERRORS as error:
        return reject(job, f"the submission is not JSON ({str(error)[:200]}); {_ADVICE}")
    except ValueError as error:
        return reject(job, str(error)[:MAX_TEXT_CHARACTERS])


def retry(job: Job, old: Job, tasks: Iterable[Job], asked: Retry) -> Job:
    """Fill in a blank job from `old`, which must have finished."""
    only_failed = asked.failed
    if not old.finished:
        return reject(job, f"job {old.id} has not finished; wait for it, or cancel it")
    if not old.command:
        return reject(job, f"job {old.id} was malformed; submit it anew")
    if old.sync and not (old.array_id or snapshots.sent_manifest_of(old)):
        return reject(job, f"the store no longer has the folder that job {old.id} sent; submit it anew")
    if only_failed and old.state == "succeeded":
        return reject(job, f"nothing of job {old.id} failed; leave out --failed to run it again")
    if array := old.array:
        indices = arrays.unsuccessful(array, tasks) if only_failed else array.indices
        if indices is None:
            return reject(
                job, f"history no longer has all the tasks of job {old.id}; submit them with --array"
            )
        if len(indices) > MAX_SUBMISSION_BYTES:
            return reject(job, "too many scattered tasks failed to be listed; leave out --failed")
        array = arrays.fresh(indices, array.limit, array.max_fails, array.has_lines, array.grid)
    fields = spec_values(old, JobSpec) | {"key": None, "after": ()}
    if asked.ttl_seconds is not None:
        fields["ttl_seconds"] = asked.ttl_seconds or None
    fields["memory_bytes"] = asked.memory_bytes or old.memory_bytes
    fields["grid_values"] = old.grid_values
    files = snapshots.inherited(old, asked.fresh)
    return _holding_sent(replace(job, array=array, lines=old.lines, layout=old.layout, files=files, **fields))


def _holding_sent(job: Job) -> Job:
    return snapshots.changed(job, holds_sent=True) if job.sync else job


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        advice = "put large arguments in a file, or split the lines"
        raise ValueError(f"the submission is {size} bytes, over the limit of {format_size(limit)}; {advice}")


def _layout(asked: Submission) -> Layout | None:
    if asked.layout is None:
        return None
    if asked.cpus:
        raise ValueError("a job with a layout gets cpu_threads cores for each rank; leave out cpus")
    return layout.parse({**asked.layout, **({"gpus": asked.gpus} if asked.gpus != 1 else {})})


def _with_advice(problem: str) -> str:
    if "unknown field" in problem:
        name, known = problem.partition("`")[2].rstrip("`"), Submission.__struct_fields__
        return f"{problem}; " + did_you_mean(name, known, f"use {', '.join(known)}", quote="`")
    if "command" in problem or "`object`" in problem:
        return f"{problem}; {_ADVICE}"
    return problem
