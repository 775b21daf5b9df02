"""Sends one announcement, by SMTP or to a webhook. These calls block."""

from sublet.config import mail_settings
from sublet.config.schema import Config
from sublet.contracts.base import encode
from sublet.contracts.policies import Announcement, Channel
from sublet.errors import SubletError, Unreachable
from sublet.notify import http_client, mail
from sublet.notify.retries import Undeliverable
from sublet_policy.notify import message


class Senders:
    def __init__(self, config: Config) -> None:
        self._settings = settings = config.mail
        self._tls = http_client.tls_context(config.policy.ca_file)
        if mistake := mail_settings.mistake(settings):
            raise SubletError(mistake)
        if settings.smtp and not (settings.to or settings.addresses or settings.copies):
            raise SubletError('mail.smtp needs somebody to write to; set mail.to, like "{user}@example.org"')
        # Read both now, so that a bad file stops the service at its start.
        mail.password(settings)
        self._token()
        wanted: dict[Channel, object] = {"mail": settings.smtp, "webhook": settings.webhook}
        self.channels = tuple(channel for channel, setting in wanted.items() if setting)

    def send(self, channel: Channel, notice: Announcement) -> None:
        if channel not in self.channels:
            raise Undeliverable(f"no {channel} is configured any more")
        send = self._send_mail if channel == "mail" else self._call_webhook
        send(notice)

    def _token(self) -> str | None:
        return http_client.read_secret("mail.webhook_token_file", self._settings.webhook_token_file)

    def _call_webhook(self, notice: Announcement) -> None:
        url = self._settings.webhook or ""
        try:
            status, _ = http_client.post(url, encode(notice), "application/json", self._token(), self._tls)
        except Unreachable as error:
            raise SubletError(f"the webhook does not answer ({error}); check mail.webhook") from None
        if not 200 <= status < 300:
            raise SubletError(f"the webhook answered with HTTP {status}; check mail.webhook and its token")

    def _send_mail(self, notice: Announcement) -> None:
        settings = self._settings
        address = mail_settings.address_of(notice.violation.user, settings)
        to = [address] if address else []
        if not (to or settings.copies):
            raise Undeliverable("there is no address for this user; add one to mail.addresses")
        letter = message.mail(notice, settings.sender or "", to or list(settings.copies))
        mail.send(letter, [*to, *settings.copies], settings, self._tls)
