"""The lines of a backup: a start, the saved records, and an end. Each is a JSON object, and the file is gzipped."""

from sublet.contracts.base import Message
from sublet.contracts.jobs import Job
from sublet.contracts.journal import NodeRecord
from sublet.contracts.placement import Learned
from sublet.contracts.policies import Record


class BackupStart(Message, frozen=True):
    last_submission: int
    nodes: dict[str, NodeRecord | None]
    learned: Learned | None = None


class SavedJob(Message, frozen=True):
    job: Job


class SavedSubmission(Message, frozen=True):
    """A submission that was acknowledged but is not yet a job. They come in order, from `last_submission` on."""

    subject: str
    data: bytes


class SavedOutput(Message, frozen=True):
    subject: str
    data: bytes


class SavedPolicyRecord(Message, frozen=True):
    record: Record


class BackupEnd(Message, frozen=True):
    jobs: int
    output_chunks: int
    violations: int = 0


BackupLine = BackupStart | SavedJob | SavedSubmission | SavedOutput | SavedPolicyRecord | BackupEnd
