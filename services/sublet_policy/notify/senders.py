"""Sends one announcement, by SMTP or to a webhook. These calls block."""

import re
import smtplib
from contextlib import closing, suppress
from email.utils import parseaddr

from sublet.config.schema import MAIL_ADDRESS, Config
from sublet.contracts.base import encode
from sublet.contracts.policies import Announcement, Channel
from sublet.errors import SubletError, Unreachable
from sublet.host.tcp_listener import split_address
from sublet_policy import http_client
from sublet_policy.notify import message


class Undeliverable(SubletError):
    """A notice failed in a way that a retry cannot mend."""


class Senders:
    def __init__(self, config: Config) -> None:
        self._settings = mail = config.mail
        self._tls = http_client.tls_context(config.policy.ca_file)
        if mail.smtp and not mail.sender:
            raise SubletError('mail.smtp needs mail.sender, like "Sublet <help@example.org>"')
        if mail.smtp and not (mail.to or mail.addresses or mail.copies):
            raise SubletError('mail.smtp needs somebody to write to; set mail.to, like "{user}@example.org"')
        if bool(mail.user) != bool(mail.password_file):
            raise SubletError("mail.user and mail.password_file go together; set both")
        if mail.user and mail.tls == "none":
            raise SubletError('a password is never sent in the clear; set mail.tls to "starttls" or "tls"')
        # Read both now, so that a bad file stops the service at its start.
        self._password()
        self._token()
        wanted: dict[Channel, object] = {"mail": mail.smtp, "webhook": mail.webhook}
        self.channels = tuple(channel for channel, setting in wanted.items() if setting)

    def send(self, channel: Channel, notice: Announcement) -> None:
        if channel not in self.channels:
            raise Undeliverable(f"no {channel} is configured any more")
        send = self._send_mail if channel == "mail" else self._call_webhook
        send(notice)

    def _password(self) -> str | None:
        return http_client.read_secret("mail.password_file", self._settings.password_file)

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
        settings, user = self._settings, notice.violation.user
        address = settings.addresses.get(user) or (settings.to or "").replace("{user}", user)
        # A user's name that is not valid in an address must not add recipients or SMTP commands.
        to = [address] if re.fullmatch(MAIL_ADDRESS, address) else []
        if not (to or settings.copies):
            raise Undeliverable("there is no address for this user; add one to mail.addresses")
        sender = settings.sender or ""
        mail = message.mail(notice, sender, to or list(settings.copies))
        try:
            with closing(self._connect()) as server:
                if settings.tls == "starttls":
                    server.starttls(context=self._tls)
                if settings.user:
                    server.login(settings.user, self._password() or "")
                refused = server.send_message(mail, parseaddr(sender)[1], [*to, *settings.copies])
                with suppress(OSError):  # the server has already accepted the mail
                    server.quit()
        except smtplib.SMTPRecipientsRefused as error:
            refused = error.recipients
        except (OSError, UnicodeError) as error:
            raise SubletError(f"the mail server did not take it ({error}); check the mail settings") from None
        if answer := refused.get((to or settings.copies)[0]):
            code, text = answer
            error_type = Undeliverable if code >= 500 else SubletError
            raise error_type(f"the mail server refused the address ({code} {text.decode(errors='replace')})")

    def _connect(self) -> smtplib.SMTP:
        host, port = split_address(self._settings.smtp or "")
        if self._settings.tls == "tls":
            return smtplib.SMTP_SSL(host, port, timeout=http_client.TIMEOUT_SECONDS, context=self._tls)
        return smtplib.SMTP(host, port, timeout=http_client.TIMEOUT_SECONDS)
