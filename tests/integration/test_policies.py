"""The policy service with a real broker, and real wardens, cgroups, mail servers and Prometheus."""

import asyncio
import io
import json
import signal
import threading
import time

import pytest
from PIL import Image

from sublet import SubletError
from sublet.bus.streams import LIMITS, Streams
from sublet.config import load
from sublet.contracts import subjects
from sublet.contracts.policies import Tier, Violation
from sublet.contracts.usage import ProgramUse
from sublet_policy.notify import message
from sublet_policy.notify.senders import Senders, Undeliverable
from tests.support.cluster import free_port, until
from tests.support.listeners import Listeners
from tests.support.warden import HOG, reporting, start_warden

MIB = 2**20
RULE = {"name": "cpu", "hosts": "n.*", "above": {"cpu_cores": 0.1}, "window": "1s", "grace": "1h"}
QUERY = 'sum by (host, user) (rate(sublet_user_cpu_seconds_total{kind="login"}[2s])) > 0.1'


@pytest.fixture
def listeners(tmp_path):
    with Listeners(tmp_path) as made:
        yield made


def start_policy(site, name="p1", **settings):
    site.start(name, "policy", "serve", "--config", "fleet/scheduler/sublet.toml", **settings)


def site_of(fleet, **settings):
    """A broker and a policy service. Login nodes need no scheduler."""
    site = fleet(nodes=("n1", "n2"))
    site.start_broker("b1")
    start_policy(site, **settings)
    until(site.client().policies, "the policy service")
    return site


def rule(duration="1h", tier=None, **changes):
    penalty = {"duration": duration, "tiers": [tier or {"cpu_cores": 0.05}]}
    return {key: it for key, it in (RULE | {"penalty": penalty} | changes).items() if it is not None}


def policy_file(site, *rules):
    (site.folder / "policy.json").write_text(json.dumps({"policy": rules}))
    return site.folder / "policy.json"


def limited_on_n1(site):
    async def read():
        bus = await site.bus("scheduler")
        found = await Streams(bus).last(LIMITS, subjects.limits_key("n1"))
        await bus.close()
        return sorted(it["user"] for it in json.loads(found[1])["limits"]) if found else []

    return asyncio.run(read())


def notices(site):
    return [notice for it in site.client().violations() for notice in it.notices]


def test_a_hog_is_throttled_and_told_and_its_limit_lifts_with_the_service_dead(fleet, user_slices, listeners):
    mail, user = listeners.mail(), user_slices.add()
    site = site_of(fleet, **mail.settings, mail_on_end=True)
    admin = site.client()
    start_warden(site, user_slices)
    holder = user.hold(64)
    user.start(HOG)
    file = policy_file(site, rule(tier={"cpu_cores": 0.05, "memory": "16MiB"}, advice="Use the queue."))
    assert "0.05 cores and 16 MiB of memory" in site.sublet("policy", "apply", file, user="admin").stdout

    until(lambda: user.cpu_limit == 0.05 and user.memory_limit, "the limits")
    assert user.cores_while_throttled() == pytest.approx(0.05, rel=0.4)
    assert (holder.poll(), user.oom_kills) == (None, 0)
    until(lambda: admin.standing(user.name).limits[0].applied, "the warden to say what it has set")
    assert "violation 1 is at tier 1" in site.sublet("policy", "explain", user.name, user="admin").stdout
    message = until(lambda: mail.received, "the mail")[0]
    text = message.get_body(["plain"]).get_content()
    assert mail.recipients == [[f"{user.name}@example.org"]]
    assert all(
        it in text for it in ("Where:  n1", "0.05 cores and 16 MiB", "Until:", "bin/", "Use the queue.")
    )
    (image,) = (it for it in message.walk() if it.get_content_type() == "image/png")
    assert f"cid:{image['Content-ID'][1:-1]}" in message.get_body(["html"]).get_content()
    assert Image.open(io.BytesIO(image.get_content())).width == 1280

    assert "pardoned" in site.sublet("pardon", "1", "--reason", "a deadline", user="admin").stdout
    until(lambda: (user.cpu_limit, user.memory_limit) == (None, None), "the pardon to lift the limits")
    assert "a deadline" in until(lambda: mail.received[1:])[0].get_body(["plain"]).get_content()

    admin.apply_policies(policy_file(site, rule("4s", name="brief")))
    until(lambda: user.cpu_limit == 0.05, "the second limit")
    violation = admin.violations()[-1]
    site.signal("p1", signal.SIGKILL)
    until(lambda: user.cpu_limit is None, "the limit to lift")
    assert time.time() >= violation.end_s - 0.1


def test_the_same_violation_arises_through_prometheus_beside_queries_that_fail(fleet, user_slices, listeners):
    port, user = free_port(), user_slices.add()
    site = site_of(fleet, policy_prometheus=listeners.prometheus(port), policy_query_interval=0.2)
    admin = site.client()
    start_warden(site, user_slices, ports_warden=port)
    queries = {"broken": "sum(", "scalar": "1", "empty": "no_such_metric", "cpu": QUERY}
    admin.apply_policies(
        policy_file(site, *(rule("3s", name=k, above=None, query=q) for k, q in queries.items()))
    )
    until(lambda: admin.policies().policies[0].hosts_reporting, "the warden")
    user.start(HOG)

    until(lambda: user.cpu_limit == 0.05, "the limit")
    (violation,) = admin.violations()
    assert (violation.policy, violation.user, violation.host) == ("cpu", user.name, "n1")
    assert violation.programs[0].cpu_cores > 0
    broken, scalar, *sound = (it.problem for it in admin.policies().policies)
    assert ("parse error" in broken, "gives a scalar" in scalar, sound) == (True, True, [None, None])
    until(lambda: user.cpu_limit is None, "the limit to lift")
    assert time.time() >= violation.end_s - 0.1
    assert [
        it.state for it in until(lambda: not admin.violations(only_active=True) and admin.violations())
    ] == ["expired"]


def test_servers_that_hang_or_fail_delay_no_limit_and_lift_none(fleet, listeners):
    released, rows = threading.Event(), [{"metric": {"host": "n1", "user": "bob"}, "value": [0, "2"]}]

    def hang(_):
        released.wait()
        return 500, {}

    def query(body):
        answer = {"status": "success", "data": {"resultType": "vector", "result": rows}}
        return hang(body) if b"slow" in body else (200, answer) if rows else (503, "down")

    listeners.callback(released.set)
    site = site_of(
        fleet,
        mail_webhook=listeners.web(hang).url,
        policy_prometheus=listeners.web(query).url,
        policy_query_interval=0.1,
    )
    admin, queries = site.client(), [rule(name=it, above=None, query=it) for it in ("slow", "quick")]
    with reporting(site, "alice"):
        admin.apply_policies(policy_file(site, *queries, rule()))
        until(lambda: limited_on_n1(site) == ["alice", "bob"], "both limits")
    assert [it.state for it in notices(site)] == ["pending"] * 2
    rows.clear()
    until(lambda: "HTTP 503" in (admin.policies().policies[1].problem or ""))
    assert limited_on_n1(site) == ["alice", "bob"]
    released.set()


def test_notices_outlast_a_frozen_leader_and_a_second_service_doubles_nothing(fleet, listeners):
    mail, heard = listeners.mail("tls"), []
    hook = listeners.web(lambda _: (302, {}))
    mail.refusal = "451 later"

    def take(body):
        heard.append(json.loads(body))
        return 200, {}

    settings = mail.settings | {
        "mail_webhook": hook.url,
        "mail_webhook_token_file": mail.settings["mail_password_file"],
    }
    site = site_of(fleet, **settings)
    start_policy(site, "p2", **settings)
    site.client().apply_policies(policy_file(site, rule()))
    with reporting(site, "alice"):
        failed = until(lambda: (them := notices(site)) and all(it.tries for it in them) and them)
    assert [(it.state, word in it.error) for it, word in zip(failed, ["451", "302"], strict=True)] == [
        ("pending", True)
    ] * 2

    site.signal("p1", signal.SIGSTOP)
    until(lambda: "leading" in (site.folder / "p2.log").read_text(), "the standby to take over")
    with reporting(site, "alice", "bob"):
        site.signal("p1", signal.SIGCONT)
        until(
            lambda: "would not store it" in (site.folder / "p1.log").read_text(),
            "the old leader to be fenced",
        )
        mail.refusal, hook.answer = None, take
        until(lambda: [it.state for it in notices(site)] == ["sent"] * 4, "every notice")
    site.stop("p2")
    assert [it.user for it in until(site.client().violations)] == limited_on_n1(site) == ["alice", "bob"]
    assert sorted(mail.recipients) == [["alice@example.org"], ["bob@example.org"]]
    assert (sorted(it["violation"]["user"] for it in heard), set(hook.tokens)) == (
        ["alice", "bob"],
        {"Bearer s3cret"},
    )


def test_users_see_only_their_own_and_a_backup_carries_it_all(fleet):
    old = site_of(fleet)
    admin, alice, file = old.client(), old.client("alice"), policy_file(old, rule())
    admin.apply_policies(file)
    with reporting(old, "alice", "bob"):
        until(lambda: len(admin.violations()) == 2)
    assert [it["user"] for it in json.loads(old.sublet("violations", "--json", user="alice").stdout)] == [
        "alice"
    ]
    assert (alice.standing().user, alice.standing().limits[0].limits) == ("alice", Tier(cpu_cores=0.05))
    for call, argument in [
        (alice.apply_policies, file),
        (alice.pardon, "alice"),
        (alice.violations, "bob"),
        (alice.standing, "bob"),
    ]:
        with pytest.raises(SubletError, match="only an admin"):
            call(argument)
    with pytest.raises(SubletError, match=r"set policy\.prometheus"):
        admin.apply_policies(policy_file(old, rule(above=None, query="up")))
    assert [it.state for it in admin.pardon("bob")] == ["pardoned"]
    before, saved = admin.violations(), old.folder / "saved.gz"
    assert json.loads(old.sublet("backup", saved, "--json").stdout)["violations"] == 2

    new = site_of(fleet)
    assert new.sublet("restore", saved).stdout.endswith("with 2 violations\n")
    until(lambda: limited_on_n1(new) == ["alice"], "the limit to be asked for again")
    assert new.client().violations() == before
    assert "restore into a new one" in new.sublet("restore", saved).stderr


def test_a_guest_that_leaves_its_gpu_idle_is_capped_and_why_names_the_policy(up, user_slices):
    cluster = up(env=user_slices.variables(enforce=False) | {"SUBLET_POLICY_ENABLED": "true"})
    client = cluster.client
    client.apply_policies(
        policy_file(cluster, rule(name="idle", hosts=None, above={"idle_gpus": 0.5}, tier={"max_gpus": 1}))
    )
    first = client.submit(["sleep", "99"])
    (violation,) = until(client.violations, "the violation")
    assert (violation.kind, violation.user) == ("guest", client.job(first).user)

    # It could never start beside the first, so it waits whether or not the cap has reached the scheduler.
    probe = client.submit(["true"], gpus=2)
    until(lambda: "policy idle" in client.why(probe).reason, "the cap")
    client.cancel(probe)
    second = client.submit(["true"])
    assert "may lease 1 GPU at once (policy idle" in cluster.sublet("why", second).stdout
    client.pardon(violation.id)
    assert (client.wait(second).state, client.job(first).state) == ("succeeded", "running")


def announcement(user, name="python"):
    violation = Violation(
        id=1,
        policy="cpu",
        kind="login",
        user=user,
        host=f"n1{name}",
        reason="2 cores",
        start_s=0,
        duration_s=60,
        offence=1,
        tier=1,
        limits=Tier(cpu_cores=1),
        programs=(ProgramUse(path=None, name=name, cpu_cores=2, memory_bytes=0),),
    )
    return message.announce(violation, "started", None)


def senders(server, **changes):
    return Senders(
        load.load(flags={k.replace("_", ".", 1): v for k, v in (server.settings | changes).items()})
    )


def test_names_stay_text_in_a_mail(listeners):
    server = listeners.mail()
    name = "<img src=x>\r\nBcc: eve@example.org\u2028=?utf-8?q?=0AX-Evil:_1?=\x1b[2J\u202eжи\n.\n"
    user = "eve@example.com>, <bob"
    with pytest.raises(Undeliverable, match=r"mail\.addresses"):
        senders(server).send("mail", announcement(user, name))
    senders(server, mail_copies="help@example.org").send("mail", announcement(user, name))
    (message,) = server.received
    assert (server.recipients, message["Bcc"], message["X-Evil"]) == ([["help@example.org"]], None, None)
    assert message["Subject"].isprintable()
    page = message.get_body(["html"]).get_content()
    assert (page.count("<img"), "&lt;img src=x&gt;\\r\\nBcc" in page, "\\x1b[2J\\u202eжи" in page) == (
        1,
        True,
        True,
    )


def test_mail_goes_only_to_a_trusted_server_that_takes_the_login_and_the_address(listeners):
    server = listeners.mail()
    for changes, cause in [
        ({"policy_ca_file": None}, "CERTIFICATE_VERIFY_FAILED"),
        ({"mail_user": "somebody"}, "535"),
        ({"mail_tls": "none"}, "never sent in the clear"),
        ({"mail_sender": None}, r"needs mail\.sender"),
    ]:
        with pytest.raises(SubletError, match=cause):
            senders(server, **changes).send("mail", announcement("alice"))
    server.refusal = "550 no such user"
    with pytest.raises(Undeliverable, match="550 no such user"):
        senders(server).send("mail", announcement("alice"))
    assert server.received == []
