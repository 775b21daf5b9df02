"""What the forecast of lengths learns from jobs that resumed."""

import pytest
from msgspec.structs import replace

from sublet.accounting.owner_activity import OwnerActivity
from sublet_scheduler.jobs import snapshots
from sublet_scheduler.jobs.length_forecast import UNKNOWN_SECONDS, LengthForecast, kind_of
from sublet_scheduler.placement.simulator import Settings, replay
from tests.support.scheduler import VirtualScheduler


def succeeded_after(*times):
    """A job with an attempt for each start, time of its last saved work, and end."""
    scheduler = VirtualScheduler()
    scheduler.submit()
    scheduler.placed()
    job = scheduler.end()
    attempts = (
        replace(job.attempts[0], started_at=start, saved_at=saved, ended_at=end)
        for start, saved, end in times
    )
    return replace(job, attempts=tuple(attempts))


def learned(job):
    forecast = LengthForecast()
    forecast.learn_from(job)
    return forecast.expect(kind_of(job), 0, 0)


@pytest.mark.parametrize(
    ("earlier", "seconds"),
    [
        ([(100, None, 900)], 60),
        ([(100, 700, 900), (None, None, 950), (1000, 1300, 1400)], 960),
    ],
    ids=["nothing saved", "resumed twice"],
)
def test_a_jobs_length_includes_the_work_that_earlier_attempts_saved(earlier, seconds):
    assert learned(succeeded_after(*earlier, (2000, 2030, 2060))) == seconds


def test_a_retry_that_resumed_from_another_jobs_work_teaches_nothing():
    assert learned(snapshots.changed(succeeded_after((100, None, 160)), key="1-a")) == UNKNOWN_SECONDS


def test_the_simulator_learns_the_whole_length_of_a_job_that_resumed(monkeypatch):
    seen = set()
    monkeypatch.setattr(LengthForecast, "succeeded", lambda _, kind, seconds: seen.add((kind, seconds)))
    busy = [(at + 1800.0, at + 3600.0) for at in range(0, 864000, 3600)]
    settings = Settings("survival", 10, 86400, 1, declared="program", checkpoint_seconds=600)
    replay(OwnerActivity({("n", 0): busy}, 864000), settings)
    assert seen == {("600", 600), ("3600", 3600), ("14400", 14400)}
