"""Where managing jobs meets their messages, and what a client says of a scheduler that lacks a request."""

import msgspec
import pytest
from msgspec.structs import replace

from sublet import JobNotFound, SubletError
from sublet.client import job_selection
from sublet.contracts import scheduler_api as api
from sublet.contracts.base import encode
from sublet.contracts.rpc import Failure, unwrap
from sublet_scheduler.notify import message
from tests.support.samples import TRACE, at, outcome
from tests.support.scheduler import StoringScheduler

SECRET = "s3cr3t"


def retry(scheduler, job_id):
    sequence = scheduler.state.last_submission + 1
    scheduler.state.submit(sequence, "alice", encode({"retry": job_id}), TRACE, 0, at(scheduler.clock))
    return scheduler.state.jobs[str(sequence)]


@pytest.mark.parametrize(
    "reason", ["could_not_start", "not_allowed", "not_kept", "lost", "from_a_newer_node"]
)
def test_a_message_leaves_out_a_reason_that_may_quote_the_command(reason):
    scheduler = StoringScheduler()
    scheduler.submit(notify=["mail"], requeue=False)
    scheduler.take()
    failure = outcome(scheduler.lease(), "failed", reason, 127)
    scheduler.hear(replace(failure, detail=f"command not found: TOKEN={SECRET}"))
    job = scheduler.state.jobs["1"]
    ended = message.about(job, 0)
    assert (SECRET in job.reason, ended.state) == (True, "failed")
    assert SECRET not in encode(ended).decode() + message.mail_text(ended)
    assert ended.reason.endswith("see: sublet job 1")


def test_a_message_has_the_reason_of_an_exit_or_a_cancellation():
    scheduler = StoringScheduler()
    scheduler.submit(), scheduler.submit(retries=1), scheduler.take()
    exited, _ = scheduler.end("1", "failed", "exited", 3), scheduler.take()
    scheduler.end("2", "failed", "could_not_start", 127)
    scheduler.ask().cancel(api.CancelJobs(("2",), "typo"))
    reasons = [message.about(it, 0).reason for it in scheduler.state.jobs.values()]
    assert reasons == [exited.attempts[0].detail, "cancelled by alice: typo"]


def test_the_retry_of_one_task_has_its_arrays_destinations():
    scheduler = StoringScheduler()
    scheduler.submit(array="1-2", notify=["mail"])
    scheduler.take()
    scheduler.end("1_1", "failed", "exited", 3)
    assert retry(scheduler, "1_1").notify == ("mail",)


def test_a_job_can_be_retried_after_its_destination_is_no_longer_allowed():
    scheduler = StoringScheduler()
    scheduler.submit(notify=["mail"])
    scheduler.take()
    scheduler.end("1", "failed", "exited", 3), scheduler.take()
    scheduler.rules = scheduler.rules._replace(notify_refusal=lambda job: "no mail" if job.notify else None)
    scheduler.restart()
    again = retry(scheduler, "1")
    assert (again.state, again.notify) == ("queued", ("mail",))
    assert retry(scheduler, scheduler.submit(notify=["mail"])).reason == "no mail"


def test_a_task_of_the_newest_job_can_be_named_wherever_one_job_is():
    scheduler = StoringScheduler()
    scheduler.submit(array="1-3"), scheduler.submit("bob", array="1-9")
    assert scheduler.ask().find("last_3").id == "1_3"
    for job_id, user, text in (
        ("last_4", "alice", "no job '1_4'"),
        ("last_", "alice", "no job '1_'"),
        ("last_1", "carol", "submitted no jobs"),
    ):
        with pytest.raises(JobNotFound, match=text):
            scheduler.ask(user, admin=True).find(job_id)


class Known(msgspec.Struct, forbid_unknown_fields=True):
    type: str


@pytest.mark.parametrize("known", [api.GetJob | api.ListJobs, Known])
async def test_a_scheduler_that_lacks_a_request_or_one_of_its_fields_is_to_be_upgraded(known):
    async def ask(request):
        """Refuses in the words that every version uses for a request that it cannot decode."""
        with pytest.raises(msgspec.ValidationError) as error:
            msgspec.json.decode(encode(request), type=known)
        return unwrap(Failure("bad_request", f"the request is not valid: {error.value}"))

    wanted = api.JobFilter(name="x")
    for ids in (None, [1]):
        with pytest.raises(SubletError, match="upgrade the scheduler"):
            await job_selection.find(ask, api.FindJobs(wanted), ids)
    with pytest.raises(SubletError, match="upgrade the scheduler"):
        await job_selection.change(ask, api.ChangeJobs("cancel"), [], wanted)
