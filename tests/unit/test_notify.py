"""`--notify`: what is allowed, what is shown, and sending to real servers from a scheduler with no broker."""

import asyncio
import gc
import json
import socket
import threading
import time
import weakref
from contextlib import suppress

import pytest
from msgspec.structs import replace

from sublet import SubletError
from sublet.config import load
from sublet.contracts import scheduler_api
from sublet.contracts.base import encode
from sublet.host.event_loop import now
from sublet.jobspec import job_options
from sublet.notify import http_client, retries
from sublet_cli.render import by_type
from sublet_scheduler.notify import message, notifier
from sublet_scheduler.notify.allowed import Allowed
from tests.support.listeners import Listeners
from tests.support.samples import TRACE, at
from tests.support.scheduler import StoringScheduler

SECRET = "s3cr3t"
MAIL = {"mail_smtp": "127.0.0.1:1", "mail_sender": "help@example.org", "mail_to": "{user}@example.org"}
SITE = MAIL | {
    "notify_addresses": "lab@example.com,*@example.net",
    "notify_webhooks": f"https://chat.example.org/hooks,http://127.0.0.1:81/,https://one.example.org/a?k={SECRET}",
}


def configured(settings):
    return load.load(flags={key.replace("_", ".", 1): it for key, it in settings.items()})


def refusal(destination, settings=SITE, user="alice"):
    config = configured(settings)
    return Allowed(config.notify, config.mail).refusal(user, destination)


@pytest.mark.parametrize(
    "destination",
    [
        *("mail", "alice@example.org", "LAB@example.com", "anyone@example.net"),
        *("https://chat.example.org/hooks", "https://CHAT.example.org:443/hooks/a/b@c?d=%2F&e"),
        *("http://127.0.0.1:81", f"https://one.example.org/a?k={SECRET}"),
    ],
)
def test_what_the_admin_allows_is_taken(destination):
    assert refusal(destination) is None


@pytest.mark.parametrize(
    ("named", "wrong"),
    [
        ("notify.addresses", ["bob@example.org", "a@sub.example.net", "a@example.network"]),
        (
            "notify.webhooks",
            [
                *(
                    f"https://chat.example.org{it}"
                    for it in ("", "/hooks2", ":444/hooks", ".example.com/hooks")
                ),
                *("http://chat.example.org/hooks", "http://127.0.0.1:8181/", "https://one.example.org/a?k=1"),
            ],
        ),
        (
            "is no destination",
            [
                *(
                    "",
                    "END",
                    "file:///etc/passwd",
                    "chat.example.org/hooks",
                    "http://127.0.0.1:81@example.com/",
                ),
                *(
                    "a@example.net, b@example.com",
                    "a@example.net\n",
                    "a%b@example.net",
                    "http://127.0.0.1:99999",
                ),
                *(
                    f"https://chat.example.org/hooks/{it}"
                    for it in (
                        "../a",
                        "%2e%2E/a",
                        "..;/a",
                        "a%2f..%2f..",
                        "%252e%252e/",
                        "..%5ca",
                        "\\",
                        "#",
                        "a b",
                        "ж",
                    )
                ),
            ],
        ),
    ],
)
def test_anything_else_is_refused_by_name(named, wrong):
    refusals = {it: refusal(it) or "" for it in wrong}
    assert {it: text for it, text in refusals.items() if named not in text or SECRET in text} == {}


def test_a_refusal_names_the_setting_that_is_missing():
    assert "mail.smtp" in refusal("mail", {})
    assert "notify.webhooks" in refusal("https://chat.example.org/hooks", {})
    assert "mail.sender" in refusal("mail", MAIL | {"mail_sender": None})
    assert "mail.to or mail.addresses" in refusal("mail", MAIL, user="eve@example.com>, <bob")


@pytest.mark.parametrize(
    "setting",
    [{"notify_webhooks": it} for it in ("chat.example.org", "https://*.example.org", "https://a.org/*")]
    + [{"notify_addresses": "example.org"}],
)
def test_a_setting_that_would_allow_nothing_is_an_error(setting):
    with pytest.raises(SubletError, match=r"notify\..*write it like"):
        configured(setting)


def test_one_destination_needs_no_list():
    assert job_options.build(["true"], {"notify": "mail"}).notify == ("mail",)


class Site(StoringScheduler):
    """A scheduler in virtual time, whose notifier sends for real."""

    def __init__(self, settings, **options):
        super().__init__(**options)
        self.config, self.sends, self.task = configured(settings), {}, None
        refuse = Allowed(self.config.notify, self.config.mail).why_refuse
        self.rules = self.rules._replace(notify_refusal=refuse)
        self.take()
        self.restart()

    def lead(self):
        self.stop()
        self.take()
        self.restart()
        self.notifier = notifier.Notifier(self.config, self.state, self.committed, self.sends)
        self.task = asyncio.create_task(self.notifier.serve())

    def stop(self):
        assert self.task is None or self.task.cancel()

    def take(self):
        decisions = super().take()
        if self.task:
            self.notifier.note(decisions.changes)
        return decisions

    async def committed(self):
        self.take()

    def finish(self, *notify, user="alice", **fields):
        job_id = self.submit(user, notify=notify, **fields)
        self.state.cancel(job_id, "cancelled by alice", now())
        self.take()
        return job_id

    def shown(self, job_id):
        return self.ask(admin=True).job(scheduler_api.GetJob(job_id)).jobs[0]

    async def until(self, job_id, *states):
        await eventually(lambda: tuple(it.state for it in self.shown(job_id).notices if it.tries) == states)
        return self.shown(job_id).notices


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
def listeners(tmp_path):
    with Listeners(tmp_path) as made:
        yield made


@pytest.fixture
async def site(monkeypatch):
    monkeypatch.setattr(notifier, "_REST_SECONDS", 0.01)
    monkeypatch.setattr(retries, "_LONGEST_WAIT_SECONDS", 0.01)
    made = []

    def make(settings, **options):
        made.append(Site(settings, **options))
        made[-1].lead()
        return made[-1]

    yield make
    for it in made:
        it.stop()


def hook(listeners, *statuses):
    """A webhook that gives these statuses in turn, and then the last one. It keeps what it gets in `got`."""

    def answer(body):
        server.got.append(json.loads(body))
        return server.statuses[min(len(server.got), len(server.statuses)) - 1], SECRET

    server = listeners.web(answer)
    server.got, server.statuses = [], statuses
    return server


def test_a_job_and_its_retry_are_refused_at_submission_and_no_answer_shows_a_url():
    scheduler = Site(SITE)
    urls = [
        f"{it}/{SECRET}" for it in ("https://chat.example.org/hooks", "https://example.com", "example.com")
    ]
    jobs = [scheduler.shown(scheduler.submit(notify=["mail", it])) for it in urls]
    assert [(it.state, it.notify[1]) for it in jobs] == [
        ("queued", "https://chat.example.org/***"),
        ("rejected", "https://example.com/***"),
        ("rejected", "***"),
    ]
    scheduler.state.submit(4, "alice", b'{"retry": "2"}', TRACE, 0, at(0))
    assert "notify.webhooks" in scheduler.shown("4").reason
    assert SECRET.encode() not in encode(scheduler.ask(admin=True).jobs(scheduler_api.ListJobs()))
    assert [it.owed_notices for it in scheduler.state.jobs.values()] == [[]] * 4


async def test_an_array_sends_one_message_and_an_eviction_or_a_retry_none(site, listeners):
    server = hook(listeners, 200)
    scheduler = site({"notify_webhooks": server.url})
    scheduler.submit(array="1-2", retries=1, notify=[server.url], env={"KEY": SECRET}, command=["a", SECRET])
    failed = ("failed", "exited", 3)
    for task, *how in [
        ("1_1", "preempted", "owner_resumed", None),
        ("1_1",),
        ("1_2", *failed),
        ("1_2", *failed),
    ]:
        assert [it for it in scheduler.state.jobs.values() if it.owed_notices] == []
        scheduler.take()
        scheduler.end(task, *how)
    scheduler.take()
    await scheduler.until("1", "sent")
    scheduler.lead()
    await scheduler.until(scheduler.finish(server.url), "sent")
    first, _ = server.got
    assert (first["text"], first["exit_code"]) == ("array 1 of alice failed: 1 succeeded, 1 failed", 3)
    assert (first["tasks"], SECRET in str(first)) == ({"succeeded": 1, "failed": 1, "cancelled": 0}, False)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308, 404])
async def test_a_redirect_or_a_wrong_url_is_given_up_on_and_the_user_sees_why(
    site, listeners, tmp_path, capsys, caplog, status
):
    server = hook(listeners, status)
    (tmp_path / "token").write_text("the admin's")
    scheduler = site({"notify_webhooks": server.url, "mail_webhook_token_file": str(tmp_path / "token")})
    await scheduler.until(job_id := scheduler.finish(f"{server.url}/{SECRET}"), "failed")
    by_type.show(scheduler.shown(job_id))
    by_type.show([scheduler.shown(job_id)])
    text = capsys.readouterr().out
    assert f"NOT SENT (tried 1 time, gave up): the webhook answered with HTTP {status}" in text
    assert ("MESSAGE NOT SENT" in text, server.tokens) == (True, [None])
    assert SECRET not in text + str([vars(it) for it in caplog.records])


async def test_a_message_is_tried_again_under_one_id_until_three_days_have_passed(site, listeners):
    server = hook(listeners, 503, 429, 204, 500)
    scheduler = site({"notify_webhooks": server.url})
    (notice,) = await scheduler.until(scheduler.finish(server.url), "sent")
    assert (notice.tries, notice.error, len({it["id"] for it in server.got})) == (3, None, 1)
    await scheduler.until(job_id := scheduler.finish(server.url), "pending")
    scheduler.state.put(replace(scheduler.state.jobs[job_id], ended_at=time.time() - 3.1 * 86400), now())
    await scheduler.until(job_id, "failed")


async def test_a_webhook_that_hangs_holds_up_nobody_else_and_a_new_term_does_not_call_it_twice(
    site, listeners
):
    let_go, callers = threading.Event(), []

    def answer(body):
        callers.append(user := json.loads(body)["user"])
        return (200 if user == "bob" or let_go.wait(60) else 500), ""

    server, other = listeners.web(answer), hook(listeners, 200)
    scheduler = site({"notify_webhooks": f"{server.url},{other.url}"})
    held = [scheduler.finish(f"{server.url}/{it}") for it in range(3)]
    await eventually(lambda: callers)
    await scheduler.until(scheduler.finish(server.url, user="bob"), "sent")
    await scheduler.until(scheduler.finish(other.url), "sent")
    scheduler.lead()
    let_go.set()
    for job_id in held:
        await scheduler.until(job_id, "sent")
    assert callers == ["alice", "bob", "alice", "alice"]


async def test_a_send_that_fails_after_its_term_logs_no_traceback(site, listeners, caplog):
    let_go = threading.Event()
    server = listeners.web(lambda _: (let_go.wait(60) and 503, ""))
    scheduler = site({"notify_webhooks": server.url})
    scheduler.finish(server.url)
    await eventually(lambda: scheduler.sends)
    scheduler.stop()
    await asyncio.wait([scheduler.task])
    scheduler.task = None
    let_go.set()
    await asyncio.wait(scheduler.sends.values())
    send = weakref.ref(scheduler.sends.popitem()[1])
    await eventually(lambda: gc.collect() >= 0 and send() is None)
    assert [it.getMessage() for it in caplog.records if it.exc_info] == []


async def test_history_keeps_a_job_until_its_message_is_sent(site, listeners):
    server = hook(listeners, 503)
    scheduler = site({"notify_webhooks": server.url}, history=1)
    job_id, *_ = scheduler.finish(server.url), scheduler.finish(), scheduler.finish()
    scheduler.lead()
    await scheduler.until(job_id, "pending")
    server.statuses = (200,)
    await eventually(lambda: job_id not in scheduler.state.jobs)


async def test_nothing_is_sent_to_a_destination_that_is_no_longer_allowed(site, listeners):
    server = hook(listeners, 200)
    scheduler = site({"notify_webhooks": server.url})
    job_id, scheduler.config = scheduler.finish(server.url), configured({})
    scheduler.lead()
    (notice,) = await scheduler.until(job_id, "failed")
    assert ("notify.webhooks" in notice.error, server.got) == (True, [])


async def test_a_name_stays_text_in_a_mail_and_a_refused_address_is_given_up_on(site, listeners):
    server = listeners.mail()
    scheduler = site(
        server.settings | {"notify_addresses": "*@example.net", "mail_copies": "help@example.org"}
    )
    name = "<b>\r\nBcc: eve@example.org\u2028=?utf-8?q?=0AX-Evil:_1?=\x1b[2Jжи\n.\n"
    await scheduler.until(scheduler.finish("mail", "lab@example.net", name=name), "sent", "sent")
    assert server.recipients == [["alice@example.org"], ["lab@example.net"]]
    mail = server.received[0]
    assert (mail["Bcc"], mail["X-Evil"], mail.get_content_type()) == (None, None, "text/plain")
    assert mail["Subject"].isprintable()
    assert all("<b>\\r\\nBcc: eve" in it for it in (mail["Subject"], mail.get_content()))
    server.refusal = "550 no such user"
    (notice,) = await scheduler.until(scheduler.finish("mail"), "failed")
    assert "550 no such user" in notice.error


def test_the_line_for_a_chat_service_has_a_name_only_if_it_is_plain():
    scheduler = Site({})
    job = scheduler.shown(scheduler.finish())
    for name in ("<!channel>", "@all", "[a](b)", "example.com", "*a*", "_a_", "`a`", "a\nb", ":x:"):
        ended = message.about(replace(job, name=name), 0)
        assert (ended.text, ended.name) == ("job 1 of alice was cancelled", name)
    assert "(tune_b lr=0.1)" in message.about(replace(job, name="tune_b lr=0.1"), 0).text


def test_a_server_that_never_finishes_its_answer_is_hung_up_on(monkeypatch):
    def trickle(listener):
        with suppress(OSError), listener.accept()[0] as peer:
            for _ in range(6000):
                peer.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
                time.sleep(0.01)
            outlasted.set()

    outlasted = threading.Event()
    monkeypatch.setattr(http_client, "TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, args=(listener,), daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(SubletError):
            http_client.post(url, b"", "text/plain", None, http_client.tls_context(None))
    assert not outlasted.is_set()
