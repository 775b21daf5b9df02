"""What people are told. Names of users, hosts and programs come from hosts, and stay plain text throughout."""

import re
from datetime import UTC, datetime
from email.message import EmailMessage
from email.utils import formatdate, parseaddr
from html import escape

from sublet.contracts.policies import Announcement, Event, Policy, Tier, Violation
from sublet.units import format_duration, format_size
from sublet_policy.engine import describe

_ADVICE = {
    "login": "Other people share this host. Stop the programs that use the most, or run them as a job "
    "on a machine that is meant for heavy work.",
    "guest": "Ask only for the GPUs that a job uses, and cancel the jobs that you no longer need: sublet cancel ID",
}
_HEADINGS = ("Program", "Processes", "Cores", "Memory")
_CHART = "chart@sublet"


def _plain(text: str) -> str:
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def _when(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).astimezone().strftime("%a %d %b %Y, %H:%M:%S %Z")


def announce(violation: Violation, event: Event, policy: Policy | None) -> Announcement:
    where = f" on {violation.host}" if violation.host else ""
    if event == "ended":
        text = f"{violation.user}: the violation of policy {violation.policy}{where} has ended"
    else:
        limited = (
            "" if violation.limits == Tier() else f", and is limited to {describe.limits(violation.limits)}"
        )
        text = f"{violation.user} broke policy {violation.policy}{where}{limited}"
    png = None
    if event == "started" and violation.programs:
        from sublet_policy.notify import chart

        png = chart.draw(violation.programs)
    advice = (policy and policy.advice) or _ADVICE[violation.kind]
    key = f"{violation.id}.{violation.start_s:.3f}.{event}"
    return Announcement(key, event, _plain(text), advice, violation, png)


def _facts(news: Announcement) -> list[tuple[str, str]]:
    it = news.violation
    reach = (
        "on every host that the policy covers" if it.kind == "login" else "for jobs that have yet to start"
    )
    facts = [
        ("Who", it.user),
        ("Where", it.host or "the whole fleet"),
        ("What", it.reason),
        ("Policy", f"{it.policy}, offence {it.offence} (violation {it.id})"),
        ("From", _when(it.start_s)),
    ]
    if it.limits == Tier():
        facts.append(("Limits", "none: this is only a warning"))
    else:
        facts.append(
            ("Limits" if news.event == "started" else "Lifted", f"{describe.limits(it.limits)}, {reach}")
        )
    if it.state != "active":
        facts.append(("Ended", f"{_when(it.end_s)}, {it.state}" + (f" ({it.note})" if it.note else "")))
    elif it.limits != Tier():
        facts.append(("Until", f"{_when(it.end_s)} ({format_duration(it.duration_s)})"))
    return [(name, _plain(value)) for name, value in facts]


def _programs(news: Announcement) -> list[tuple[str, ...]]:
    rows = [
        (
            _plain(it.path or it.name),
            str(it.processes),
            f"{it.cpu_cores:.2f}",
            format_size(round(it.memory_bytes)),
        )
        for it in news.violation.programs
    ]
    return [_HEADINGS, *rows] if news.chart_png else []


def _text(news: Announcement) -> str:
    lines = [f"{news.text}.", "", *(f"{name + ':':8}{value}" for name, value in _facts(news))]
    if rows := _programs(news):
        lines += ["", "Top programs, on average:", ""]
        lines += [f"{cores:>7} {memory:>11} {count:>10}  {name}" for name, count, cores, memory in rows]
    return "\n".join([*lines, "", "How to avoid this:", news.advice, ""])


def _html(news: Announcement) -> str:
    def row(cells: tuple[str, ...], tags: str, aligned: str) -> str:
        styled = (
            f'<t{tag} style="padding:2px 14px 2px 0;text-align:{aligned if column else "left"}">{escape(cell)}</t{tag}>'
            for column, (tag, cell) in enumerate(zip(tags, cells, strict=True))
        )
        return f"<tr>{''.join(styled)}</tr>"

    parts = [
        f"<p>{escape(news.text)}.</p><table>",
        *(row(it, "hd", "left") for it in _facts(news)),
        "</table>",
    ]
    if rows := _programs(news):
        parts += [
            "<h3>Top programs, on average</h3>",
            f'<img src="cid:{_CHART}" width="640" style="max-width:100%" alt="A chart of the table below"><table>',
            *(row(it, "dddd" if number else "hhhh", "right") for number, it in enumerate(rows)),
            "</table>",
        ]
    parts.append(f'<h3>How to avoid this</h3><p style="white-space:pre-line">{escape(news.advice)}</p>')
    return (
        '<!doctype html><html><body style="font-family:sans-serif">\n' + "\n".join(parts) + "\n</body></html>"
    )


def mail(news: Announcement, sender: str, to: list[str]) -> EmailMessage:
    message = EmailMessage()
    # The library, and mail clients, would decode a name that is written like an encoded word.
    message["Subject"] = re.sub(r"=\?", "= ?", f"[Sublet] {news.text}")
    message["From"], message["To"] = sender, ", ".join(to)
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = f"<sublet.{news.id}@{parseaddr(sender)[1].rpartition('@')[2]}>"
    message["Auto-Submitted"] = "auto-generated"
    message.set_content(_text(news), cte="quoted-printable")
    page = EmailMessage()
    page.set_content(_html(news), subtype="html", cte="quoted-printable")
    if news.chart_png:
        page.add_related(
            news.chart_png, "image", "png", cid=f"<{_CHART}>", filename="usage.png", disposition="inline"
        )
    message.make_alternative()
    message.attach(page)
    return message
