"""Checks the promises against what guests and owners recorded, and not against what Sublet says."""

import fcntl
import time
from collections import Counter

# A guest locks a file that stands for its GPU. The lock lasts exactly as long as any process of the guest.
GUEST = """
    trap '' TERM; exec 9>> "$CUDA_VISIBLE_DEVICES"
    flock -n 9 || echo "shared $SUBLET_JOB_ID $SUBLET_ATTEMPT" >> record
    echo "start $SUBLET_JOB_ID $SUBLET_ATTEMPT" >> record
    (setsid sleep 60 &); sleep "$0"
    echo "done $SUBLET_JOB_ID $SUBLET_ATTEMPT" >> record
"""


class Records:
    def __init__(self, folder, gpus):
        self.folder = folder
        folder.mkdir()
        for name in ("record", *(gpu.uuid for gpu in gpus)):
            (folder / name).touch()
            (folder / name).chmod(0o666)

    def submit(self, client, seconds, **options):
        command = ["sh", "-c", GUEST, str(seconds)]
        return client.submit(command, cwd=self.folder, pin="uuid", check=False, **options)

    def has_guest(self, gpu, for_seconds=0):
        """Whether a guest holds the GPU. A guest that starts during the check records the GPU as shared."""
        with open(self.folder / gpu.uuid) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            time.sleep(for_seconds)
            return False

    def owner_uses(self, gpu, seconds):
        """Use a claimed GPU as its owner would, and record whether a guest was on it."""
        line = "intruder" if self.has_guest(gpu, seconds) else "claimed"
        with open(self.folder / "record", "a") as record:
            record.write(f"{line} {gpu.node} {gpu.index}\n")

    def lines(self):
        return Counter(tuple(line.split()) for line in (self.folder / "record").read_text().splitlines())


def broken_promises(lines, acknowledged, jobs, outcomes_seen):
    by_id, found = {job.id: job for job in jobs}, set()
    found |= {f"a GPU was shared by job {job}" for kind, job, _ in lines if kind == "shared"}
    found |= {
        f"a guest was on {node} after a claim returned" for kind, node, _ in lines if kind == "intruder"
    }
    found |= {
        f"a lease of job {line[1]} started twice"
        for line, count in lines.items()
        if line[0] == "start" and count > 1
    }
    for job_id in acknowledged:
        job = by_id.get(job_id)
        if not (job and job.state == "succeeded" and lines["done", job_id, str(job.attempts[-1].number)]):
            found.add(f"job {job_id} was lost")
    outcomes = Counter(
        job_id for job_id, *_ in outcomes_seen | {(job.id, job.state, job.ended_at) for job in jobs}
    )
    return found | {f"job {job_id} has two outcomes" for job_id, count in outcomes.items() if count > 1}
