"""Write schemas/ from the message types: `make schemas`. A test fails while the folder is stale."""

import json
from functools import reduce
from operator import or_
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import msgspec

from sublet.contracts import (
    backup,
    checkpoints,
    control_api,
    credentials,
    gpus,
    health,
    health_api,
    job_notices,
    jobs,
    journal,
    leases,
    owner_api,
    policies,
    scheduler_api,
    sensor_link,
    storage,
    usage,
)
from sublet.contracts.rpc import Failure, Request

FOLDER = Path(__file__).parent.parent / "schemas"


class Channel(NamedTuple):
    address: str
    message: str
    description: str
    reply: str | None = None


def requests_in(contract: ModuleType) -> list[type[Request[Any]]]:
    """Every request that a module of contracts defines."""
    own = (
        it for it in vars(contract).values() if isinstance(it, type) and it.__module__ == contract.__name__
    )
    return [it for it in own if issubclass(it, Request) and not it.__subclasses__()]


def _requests(contract: ModuleType) -> Any:
    return reduce(or_, requests_in(contract))


def _replies(contract: ModuleType, refusal: type) -> Any:
    return reduce(or_, (it.reply_type() for it in requests_in(contract)), refusal)


MESSAGES: dict[str, Any] = {
    "submission": jobs.Submission,
    "retry": jobs.Retry,
    "checkpoint_request": _requests(checkpoints),
    "checkpoint_answer": checkpoints.Answer,
    "storage_request": _requests(storage),
    "storage_reply": _replies(storage, Failure),
    "job": jobs.Job,
    "log_chunk": jobs.LogChunk,
    "api_request": _requests(scheduler_api),
    "api_reply": _replies(scheduler_api, Failure),
    "lease_command": leases.LeaseCommand,
    "lease_event": leases.LeaseEvent,
    "node_report": gpus.NodeReport,
    "gpu_event": gpus.GpuEvent,
    "needless_eviction": gpus.NeedlessEviction,
    "training_resumed": gpus.TrainingResumed,
    "journal_batch": journal.Batch,
    "sensor_link": sensor_link.FromSensor | sensor_link.ToSensor,
    "sensor_request": _requests(health_api),
    "sensor_reply": _replies(health_api, owner_api.Denied),
    "host_usage": usage.HostUsage,
    "host_limits": usage.HostLimits,
    "gpu_limits": usage.GpuLimits,
    "pulse": health.Pulse,
    "owner_request": owner_api.OwnerRequest,
    "owner_reply": owner_api.OwnerReply,
    "control_request": _requests(control_api),
    "control_reply": _replies(control_api, owner_api.Denied),
    "policy_request": _requests(policies),
    "policy_reply": _replies(policies, Failure),
    "policy_record": policies.Record | policies.Leader,
    "job_webhook": job_notices.JobEnded,
    "policy_webhook": policies.Announcement,
    "credentials": credentials.Credentials,
    "backup_line": backup.BackupLine,
}

CHANNELS = {
    "submit": Channel(
        "job.submit", "submission", "User to scheduler. The stream's sequence is the job's id."
    ),
    "submitDirect": Channel(
        "job.direct",
        "submission",
        "The same, without the relay that keeps users' `Nats-Msg-Id` apart. Use it only with random ids.",
    ),
    "api": Channel("api.{type}", "api_request", "User to scheduler, as a request.", reply="api_reply"),
    "policy": Channel(
        "policy.{type}", "policy_request", "User to the policy service, as a request.", reply="policy_reply"
    ),
    "jobEvents": Channel(
        "out.job.{job}",
        "job",
        "Scheduler to the job's user, on each change. An array's counts come at most ten times a second.",
    ),
    "liveOutput": Channel("out.log.{job}.{attempt}.{node}", "log_chunk", "Broker to the job's user."),
    "storedOutput": Channel("log.{node}.{user}.{job}.{attempt}", "log_chunk", "Executor to the log stream."),
    "leaseCommands": Channel("lease.command.{node}", "lease_command", "Scheduler to executor."),
    "leaseEvents": Channel("lease.event.{node}", "lease_event", "Executor to scheduler."),
    "checkpoints": Channel(
        "checkpoint.{node}",
        "checkpoint_request",
        "Node to scheduler, for checkpoints of version 0.1. Bytes follow a newline.",
        reply="checkpoint_answer",
    ),
    "storage": Channel(
        "storage.{role}.{name}",
        "storage_request",
        "Node or user to the storage service, sent as `storage`. Bytes follow a newline.",
        reply="storage_reply",
    ),
    "fleet": Channel("$KV.fleet.{node}.gpus", "node_report", "Sensor to the fleet bucket."),
    "gpuIdle": Channel("gpu.idle.{node}", "gpu_event", "Sensor: a GPU's idle window began, or ended."),
    "gpuBusy": Channel("gpu.busy.{node}", "gpu_event", "Sensor: a GPU cannot be lent."),
    "gpuNeedless": Channel(
        "gpu.needless.{node}",
        "needless_eviction",
        "Executor: the CUDA hold evicted guests for a program that then used no GPU.",
    ),
    "gpuPulse": Channel("gpu.pulse.{node}", "pulse", "Sensor: a pulse has finished."),
    "gpuQuarantine": Channel("gpu.quarantine.{node}", "gpu_event", "Sensor: a GPU's faults changed."),
    "health": Channel(
        "health.{node}", "sensor_request", "Scheduler to sensor, for an admin.", reply="sensor_reply"
    ),
    "usage": Channel("usage.{host}", "host_usage", "Warden to the policy service."),
    "gpuLimits": Channel("$KV.limits.gpus", "gpu_limits", "Policy service to the scheduler."),
    "hostLimits": Channel("$KV.limits.host.{host}", "host_limits", "Policy service to a warden."),
    "training": Channel("training.resumed.{node}", "training_resumed", "Owner to executor."),
    "journal": Channel("journal", "journal_batch", "Scheduler to its journal."),
}


def _channel(channel: Channel) -> dict[str, Any]:
    names = [part[1:-1] for part in channel.address.split(".") if part.startswith("{")]
    messages = [name for name in (channel.message, channel.reply) if name]
    return {
        "address": channel.address,
        "description": channel.description,
        "parameters": {name: {} for name in names},
        "messages": {name: {"$ref": f"#/components/messages/{name}"} for name in messages},
    }


def generate() -> dict[str, str]:
    """The text of each file, by name."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    files = {f"{name}.json": dialect | msgspec.json.schema(kind) for name, kind in MESSAGES.items()}
    on_the_bus = sorted({name for it in CHANNELS.values() for name in (it.message, it.reply) if name})
    payloads, components = msgspec.json.schema_components(
        [MESSAGES[name] for name in on_the_bus], ref_template="#/components/schemas/{name}"
    )
    files["asyncapi.json"] = {
        "asyncapi": "3.0.0",
        "info": {"title": "Sublet", "version": "1"},
        "defaultContentType": "application/json",
        "channels": {name: _channel(channel) for name, channel in CHANNELS.items()},
        "components": {
            "messages": {
                name: {"payload": _plain(it)} for name, it in zip(on_the_bus, payloads, strict=True)
            },
            "schemas": components,
        },
    }
    return {name: json.dumps(content, indent=2) + "\n" for name, content in files.items()}


def _plain(schema: dict[str, Any]) -> dict[str, Any]:
    """AsyncAPI's `discriminator` is a name, where OpenAPI's is an object."""
    return schema | {"discriminator": "type"} if "discriminator" in schema else schema


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.json"):
        old.unlink()
    for file_name, text in generate().items():
        (FOLDER / file_name).write_text(text)
