"""Which destinations the admin allows. This is asked when a job is submitted, and again before each send."""

from typing import TYPE_CHECKING, NamedTuple

from sublet.config import mail_settings
from sublet.contracts import destinations
from sublet.contracts.jobs import Job

if TYPE_CHECKING:
    from sublet.config.schema import Mail, Notify

_FORMS = "give mail, an address like ann@example.org, or a URL like https://host/path with no password, # or .. in it"


class Allowed(NamedTuple):
    notify: "Notify"
    mail: "Mail"

    def why_refuse(self, job: Job) -> str | None:
        return next(filter(None, (self.refusal(job.user, it) for it in job.notify)), None)

    def refusal(self, user: str, destination: str) -> str | None:
        if found := destinations.webhook(destination):
            problem = self._webhook_problem(found)
        elif destinations.is_mail(destination):
            problem = self._mail_problem(user, destination)
        else:
            return f"--notify has something that is no destination; {_FORMS}"
        return problem and f"cannot notify {destinations.masked(destination)}: {problem}"

    def _webhook_problem(self, asked: destinations.Webhook) -> str | None:
        allowed = list(filter(None, map(destinations.webhook, self.notify.webhooks)))
        if any(it.allows(asked) for it in allowed):
            return None
        # The rest of an allowed URL may be a secret too.
        origins = ", ".join(sorted({it.origin for it in allowed})[:5])
        has = f", which has some URLs of {origins}" if origins else ""
        return f"it is not under a URL in the scheduler's notify.webhooks{has}; ask the admin to add it"

    def _mail_problem(self, user: str, destination: str) -> str | None:
        if not self.mail.smtp:
            return "the scheduler has no mail server; ask the admin to set mail.smtp"
        if mistake := mail_settings.mistake(self.mail):
            return f"the admin must mend the scheduler's settings: {mistake}"
        own = mail_settings.address_of(user, self.mail)
        if destination == destinations.OWN_MAIL:
            return None if own else "you have no address; ask the admin to set mail.to or mail.addresses"
        allowed = {it.lower() for it in (*self.notify.addresses, own or "")}
        if allowed & {destination.lower(), f"*@{destination.lower().partition('@')[2]}"}:
            return None
        advice = "use --notify mail, or ask" if own else "ask"
        return f"it is not in the scheduler's notify.addresses; {advice} the admin to add it"
