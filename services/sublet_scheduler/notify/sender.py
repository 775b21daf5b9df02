"""Sends one message about a job. The call blocks, and no error of it shows a webhook's URL or its reply."""

import ssl
from functools import cache

from sublet.config import mail_settings
from sublet.config.schema import Config
from sublet.contracts import destinations
from sublet.contracts.base import encode
from sublet.contracts.job_notices import JobEnded
from sublet.contracts.jobs import Job
from sublet.errors import SubletError, Unreachable
from sublet.notify import http_client, mail
from sublet.notify.retries import Undeliverable
from sublet_scheduler.notify import message
from sublet_scheduler.notify.allowed import Allowed

# Request Timeout, Too Early and Too Many Requests.
_PASSING_REFUSALS = (408, 425, 429)

_mail_tls = cache(http_client.tls_context)


def send(config: Config, job: Job, index: int) -> None:
    destination, ended = job.notify[index], message.about(job, index)
    if refusal := Allowed(config.notify, config.mail).refusal(job.user, destination):
        raise Undeliverable(f"the settings have changed; {refusal}")
    if destinations.is_mail(destination):
        settings = config.mail
        if destination == destinations.OWN_MAIL:
            destination = mail_settings.address_of(job.user, settings) or ""
        subject, text = message.headline(job), message.mail_text(ended)
        letter = mail.new_message(ended.id, subject, text, settings.sender or "", [destination])
        mail.send(letter, [destination], settings, _mail_tls(config.policy.ca_file))
    else:
        _call_webhook(destination, ended, _webhook_tls(config.policy.ca_file))


@cache
def _webhook_tls(ca_file: str | None) -> ssl.SSLContext:
    """Users' webhooks are mostly public services, so a site's own authority does not replace the system's."""
    context = http_client.tls_context(ca_file)
    if ca_file:
        context.load_default_certs()
    return context


def _call_webhook(url: str, ended: JobEnded, tls: ssl.SSLContext) -> None:
    try:
        status, _ = http_client.post(url, encode(ended), "application/json", None, tls, most_reply_bytes=0)
    except Unreachable as error:
        raise SubletError(f"the webhook does not answer ({error})") from None
    problem = f"the webhook answered with HTTP {status}"
    if 300 <= status < 400:
        raise Undeliverable(f"{problem}, and a redirect is never followed; give the URL that it leads to")
    if 400 <= status < 500 and status not in _PASSING_REFUSALS:
        raise Undeliverable(f"{problem}; check its URL")
    if not 200 <= status < 300:
        raise SubletError(problem)
