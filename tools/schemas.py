"""Write schemas/ from the message types: `make schemas`. A test fails while the folder is stale."""

import json
from pathlib import Path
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
    jobs,
    journal,
    leases,
    owner_api,
    policies,
    scheduler_api,
    sensor_link,
    usage,
)
from sublet.contracts.base import FORMAT_VERSION

FOLDER = Path(__file__).parent.parent / "schemas"


class Channel(NamedTuple):
    address: str
    message: str
    description: str
    reply: str | None = None


MESSAGES: dict[str, Any] = {
    "submission": jobs.Submission,
    "retry": jobs.Retry,
    "checkpoint_request": checkpoints.CheckpointRequest,
    "checkpoint_answer": checkpoints.Answer,
    "job": jobs.Job,
    "log_chunk": jobs.LogChunk,
    "api_request": scheduler_api.Request,
    "api_reply": scheduler_api.Reply,
    "lease_command": leases.LeaseCommand,
    "lease_event": leases.LeaseEvent,
    "node_report": gpus.NodeReport,
    "gpu_event": gpus.GpuEvent,
    "training_resumed": gpus.TrainingResumed,
    "journal_batch": journal.Batch,
    "sensor_link": sensor_link.FromSensor | sensor_link.ToSensor,
    "sensor_request": health_api.SensorRequest | health_api.GetGpuUse,
    "sensor_reply": health_api.SensorReply | health_api.GpuUse,
    "host_usage": usage.HostUsage,
    "host_limits": usage.HostLimits,
    "gpu_limits": usage.GpuLimits,
    "pulse": health.Pulse,
    "owner_request": owner_api.OwnerRequest,
    "owner_reply": owner_api.OwnerReply,
    "control_request": control_api.ControlRequest,
    "control_reply": control_api.ControlReply,
    "policy_request": policies.PolicyRequest,
    "policy_reply": policies.PolicyReply,
    "policy_record": policies.Record | policies.Leader,
    "policy_webhook": policies.Announcement,
    "credentials": credentials.Credentials,
    "backup_line": backup.BackupLine,
}

CHANNELS = {
    "submit": Channel(
        "job.submit", "submission", "User to scheduler. The stream's sequence is the job's id."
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
        "Executor to scheduler. Bytes follow a newline.",
        reply="checkpoint_answer",
    ),
    "fleet": Channel("$KV.fleet.{node}.gpus", "node_report", "Sensor to the fleet bucket."),
    "gpuIdle": Channel("gpu.idle.{node}", "gpu_event", "Sensor: a GPU's idle window began, or ended."),
    "gpuBusy": Channel("gpu.busy.{node}", "gpu_event", "Sensor: a GPU cannot be lent."),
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
        "info": {"title": "Sublet", "version": str(FORMAT_VERSION)},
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
