"""The lines of a backup: a start, the saved records, and an end. Each is a JSON object, and the file is gzipped.

The line of a blob is followed by the blob's bytes.
"""

from msgspec import Struct

from sublet.contracts.base import Message
from sublet.contracts.jobs import Job
from sublet.contracts.journal import NodeRecord
from sublet.contracts.placement import Learned
from sublet.contracts.policies import Record
from sublet.contracts.snapshots import Blob


class BackupStart(Message, frozen=True):
    last_submission: int
    nodes: dict[str, NodeRecord | None]
    learned: Learned | None = None
    # Version 0.1 gave the time only in the gzip header.
    made_at: float | None = None
    # False if it was made with `--no-files`.
    has_files: bool = True


class SavedBlob(Message, frozen=True):
    user: str
    blob: Blob
    is_manifest: bool = False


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


class DamagedFiles(Struct, frozen=True):
    """A job with a snapshot that could not be read whole. The backup has the parts that could."""

    job_id: str
    problem: str


class BackupEnd(Message, frozen=True):
    jobs: int
    output_chunks: int
    violations: int = 0
    jobs_with_files: int = 0
    file_bytes: int = 0
    damaged: tuple[DamagedFiles, ...] = ()


BackupLine = (
    BackupStart | SavedBlob | SavedJob | SavedSubmission | SavedOutput | SavedPolicyRecord | BackupEnd
)
