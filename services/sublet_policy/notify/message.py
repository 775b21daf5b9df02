"""The text and mail of a notice. Names of users, hosts and programs are untrusted, so they are always escaped."""

from datetime import UTC, datetime
from email.message import EmailMessage
from html import escape

from sublet.contracts.policies import Announcement, Event, Policy, Tier, Violation
from sublet.notify.mail import new_message, printable
from sublet.units import format_duration, format_size
from sublet_policy.engine import describe

_ADVICE = {
    "login": "Other people share this host. Stop the programs that use the most, or run them as a job "
    "on a machine that is meant for heavy work.",
    "guest": "Ask only for the GPUs that a job uses, and cancel the jobs that you no longer need: sublet cancel ID",
}
_REACH = {"login": "on every host that the policy covers", "guest": "for jobs that have yet to start"}
_HEADINGS = ("Program", "Processes", "Cores", "Memory")
_CHART_ID = "chart@sublet"
_HTML_START = '<!doctype html><html><body style="font-family:sans-serif">'


def _local_time(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).astimezone().strftime("%a %d %b %Y, %H:%M:%S %Z")


def announce(violation: Violation, event: Event, policy: Policy | None) -> Announcement:
    where = f" on {violation.host}" if violation.host else ""
    if event == "ended":
        text = f"{violation.user}: the violation of policy {violation.policy}{where} has ended"
    else:
        text = f"{violation.user} broke policy {violation.policy}{where}"
        if violation.limits != Tier():
            text += f", and is limited to {describe.limits(violation.limits)}"
    png = None
    if event == "started" and violation.programs:
        from sublet_policy.notify import chart

        png = chart.draw(violation.programs)
    advice = (policy and policy.advice) or _ADVICE[violation.kind]
    key = f"{violation.id}.{violation.start_s:.3f}.{event}"
    return Announcement(key, event, printable(text), advice, violation, png)


def _facts(notice: Announcement) -> list[tuple[str, str]]:
    it = notice.violation
    reach = _REACH[it.kind]
    facts = [
        ("Who", it.user),
        ("Where", it.host or "the whole fleet"),
        ("What", it.reason),
        ("Policy", f"{it.policy}, offence {it.offence} (violation {it.id})"),
        ("From", _local_time(it.start_s)),
    ]
    if it.limits == Tier():
        facts.append(("Limits", "none: this is only a warning"))
    else:
        label = "Limits" if notice.event == "started" else "Lifted"
        facts.append((label, f"{describe.limits(it.limits)}, {reach}"))
    if it.state != "active":
        facts.append(("Ended", f"{_local_time(it.end_s)}, {it.state}" + (f" ({it.note})" if it.note else "")))
    elif it.limits != Tier():
        facts.append(("Until", f"{_local_time(it.end_s)} ({format_duration(it.duration_s)})"))
    return [(name, printable(value)) for name, value in facts]


def _program_rows(notice: Announcement) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for it in notice.violation.programs:
        memory = format_size(round(it.memory_bytes))
        rows.append((printable(it.path or it.name), str(it.processes), f"{it.cpu_cores:.2f}", memory))
    return rows if notice.chart_png else []


def _text(notice: Announcement) -> str:
    lines = [f"{notice.text}.", "", *(f"{name + ':':8}{value}" for name, value in _facts(notice))]
    if rows := _program_rows(notice):
        lines += ["", "Top programs, on average:", ""]
        lines += [f"{cores:>7} {memory:>11} {count:>10}  {name}" for name, count, cores, memory in rows]
    return "\n".join([*lines, "", "How to avoid this:", notice.advice, ""])


def _html_row(cells: tuple[str, ...], tags: list[str], align: str) -> str:
    """The first cell is always aligned left, and the others by `align`."""
    styled = (
        f'<{tag} style="padding:2px 14px 2px 0;text-align:{align if column else "left"}">{escape(cell)}</{tag}>'
        for column, (tag, cell) in enumerate(zip(tags, cells, strict=True))
    )
    return f"<tr>{''.join(styled)}</tr>"


def _html(notice: Announcement) -> str:
    facts = (_html_row(it, ["th", "td"], "left") for it in _facts(notice))
    parts = [_HTML_START, f"<p>{escape(notice.text)}.</p><table>", *facts, "</table>"]
    if rows := _program_rows(notice):
        parts += [
            "<h3>Top programs, on average</h3>",
            f'<img src="cid:{_CHART_ID}" width="640" style="max-width:100%" alt="A chart of the table below"><table>',
            _html_row(rows[0], ["th"] * 4, "right"),
            *(_html_row(it, ["td"] * 4, "right") for it in rows[1:]),
            "</table>",
        ]
    parts.append(f'<h3>How to avoid this</h3><p style="white-space:pre-line">{escape(notice.advice)}</p>')
    return "\n".join([*parts, "</body></html>"])


def mail(notice: Announcement, sender: str, to: list[str]) -> EmailMessage:
    message = new_message(notice.id, notice.text, _text(notice), sender, to)
    page = EmailMessage()
    page.set_content(_html(notice), subtype="html", cte="quoted-printable")
    if notice.chart_png:
        page.add_related(
            notice.chart_png, "image", "png", cid=f"<{_CHART_ID}>", filename="usage.png", disposition="inline"
        )
    message.make_alternative()
    message.attach(page)
    return message
