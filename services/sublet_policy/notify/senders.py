"""Sending one announcement, by SMTP or to a webhook. These calls block."""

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
from sublet_policy.notify import message as notify_message


class Undeliverable(SubletError):
    """Another try would fare no better."""


class Senders:
    def __init__(self, config: Config) -> None:
        self._settings = it = config.mail
        self._tls = http_client.trusting(config.policy.ca_file)
        faults = {
            'mail.smtp needs mail.sender, like "Sublet <help@example.org>"': it.smtp and not it.sender,
            'mail.smtp needs somebody to write to; set mail.to, like "{user}@example.org"': (
                it.smtp and not (it.to or it.addresses or it.copies)
            ),
            "mail.user and mail.password_file go together; set both": bool(it.user) != bool(it.password_file),
            'a password is never sent in the clear; set mail.tls to "starttls" or "tls"': it.user
            and it.tls == "none",
        }
        for message in (message for message, found in faults.items() if found):
            raise SubletError(message)
        self._password()
        self._token()
        wanted: dict[Channel, object] = {"mail": it.smtp, "webhook": it.webhook}
        self.channels = tuple(channel for channel, setting in wanted.items() if setting)

    def send(self, channel: Channel, news: Announcement) -> None:
        if channel not in self.channels:
            raise Undeliverable(f"no {channel} is configured any more")
        (self._mail if channel == "mail" else self._call)(news)

    def _password(self) -> str | None:
        return http_client.secret("mail.password_file", self._settings.password_file)

    def _token(self) -> str | None:
        return http_client.secret("mail.webhook_token_file", self._settings.webhook_token_file)

    def _call(self, news: Announcement) -> None:
        try:
            status, _ = http_client.post(
                self._settings.webhook or "", encode(news), "application/json", self._token(), self._tls
            )
        except Unreachable as error:
            raise SubletError(f"the webhook does not answer ({error}); check mail.webhook") from None
        if not 200 <= status < 300:
            raise SubletError(f"the webhook answered with HTTP {status}; check mail.webhook and its token")

    def _mail(self, news: Announcement) -> None:
        settings, user = self._settings, news.violation.user
        own = settings.addresses.get(user) or (settings.to or "").replace("{user}", user)
        # A name that is no part of an address must not add recipients, or lines to the dialogue.
        to = [own] if re.fullmatch(MAIL_ADDRESS, own) else []
        if not (to or settings.copies):
            raise Undeliverable("there is no address for this user; add one to mail.addresses")
        sender = settings.sender or ""
        message = notify_message.mail(news, sender, to or list(settings.copies))
        try:
            with closing(self._connect()) as server:
                if settings.tls == "starttls":
                    server.starttls(context=self._tls)
                if settings.user:
                    server.login(settings.user, self._password() or "")
                refused = server.send_message(message, parseaddr(sender)[1], [*to, *settings.copies])
                with suppress(OSError):  # the mail has been taken
                    server.quit()
        except smtplib.SMTPRecipientsRefused as error:
            refused = error.recipients
        except (OSError, UnicodeError) as error:
            raise SubletError(f"the mail server did not take it ({error}); check the mail settings") from None
        if answer := refused.get((to or settings.copies)[0]):
            kind = Undeliverable if answer[0] >= 500 else SubletError
            raise kind(
                f"the mail server refused the address ({answer[0]} {answer[1].decode(errors='replace')})"
            )

    def _connect(self) -> smtplib.SMTP:
        host, port = split_address(self._settings.smtp or "")
        if self._settings.tls == "tls":
            return smtplib.SMTP_SSL(host, port, timeout=http_client.TIMEOUT_SECONDS, context=self._tls)
        return smtplib.SMTP(host, port, timeout=http_client.TIMEOUT_SECONDS)
