"""`--notify` under `sublet up` and on a fleet, with real mail and web servers, and no policy service."""

import json
import signal

import pytest

from sublet import JobNotFound
from tests.support.cluster import until
from tests.support.listeners import Listeners

SECRET = "s3cr3t"


@pytest.fixture
def servers(tmp_path):
    """A mail server, and a webhook that fails until its `status` is changed."""

    def answer(body):
        hook.got.append((status := hook.status, json.loads(body)))
        return status, ""

    with Listeners(tmp_path) as listeners:
        mail, hook = listeners.mail(), listeners.web(answer)
        hook.status, hook.got = 503, []
        yield mail, hook, mail.settings | {"notify_webhooks": f"{hook.url}/hooks"}


def until_notices(client, job_id, *states):
    until(lambda: tuple(it.state for it in client.job(job_id).notices if it.tries) == states, states)


def test_a_message_outlasts_a_killed_scheduler(servers, up):
    mail, hook, settings = servers
    cluster = up(gpus=1, window="0", env={f"SUBLET_{key.upper()}": it for key, it in settings.items()})
    flags = ["--name", "tune", "--notify", "mail", "--notify", f"{hook.url}/hooks/{SECRET}"]
    done = cluster.sublet("run", "--json", *flags, "--", "sh", "-c", "exit 3")
    assert (done.returncode, json.loads(done.stdout)["notify"]) == (3, ["mail", f"{hook.url}/***"])
    until_notices(cluster.client, "1", "sent", "pending")
    cluster.signal("scheduler", signal.SIGKILL)
    hook.status = 200
    until_notices(cluster.client, "1", "sent", "sent")
    (letter,), (status, body) = mail.received, hook.got[-1]
    assert letter["Subject"] == f"[Sublet] job 1 (tune) of {body['user']} failed with exit code 3"
    assert (status, body["state"], body["usage"]["peak_host_memory_bytes"] > 0) == (200, "failed", True)
    assert SECRET not in cluster.logs()


def test_on_a_fleet_a_message_outlasts_a_failover_and_is_its_users_alone(servers, fleet):
    mail, hook, settings = servers
    site = fleet()
    site.start_broker("b1")
    site.start_scheduler("s1", **settings)
    alice = site.client("alice")
    until(alice.status)
    site.start_scheduler("s2", **settings)
    refused = site.sublet("submit", "--notify", f"{hook.url}/admin", "--", "true", user="alice")
    assert (refused.returncode, "notify.webhooks" in refused.stderr) == (1, True)
    job_id = alice.submit(["true"], array="1-3", notify=["mail", f"{hook.url}/hooks/{SECRET}"])
    alice.cancel(job_id)
    until_notices(alice, job_id, "sent", "pending")
    site.stop("s1")
    hook.status = 200
    until_notices(alice, job_id, "sent", "sent")
    assert (mail.recipients, len({body["id"] for _, body in hook.got})) == ([["alice@example.org"]], 1)
    with pytest.raises(JobNotFound):
        site.client("bob").job(job_id)
    assert SECRET not in str(site.client().jobs()) + site.logs()
