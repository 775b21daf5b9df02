"""Makes a mail's headers, and hands the mail to the server that the `mail` settings name."""

import smtplib
import ssl
from collections.abc import Sequence
from contextlib import closing, suppress
from email.message import EmailMessage
from email.utils import formatdate, parseaddr

from sublet.config.schema import Mail
from sublet.errors import SubletError
from sublet.host.tcp_listener import split_address
from sublet.notify import http_client
from sublet.notify.retries import Undeliverable


def printable(text: str) -> str:
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def new_message(message_id: str, subject: str, text: str, sender: str, to: Sequence[str]) -> EmailMessage:
    message = EmailMessage()
    # `email` and mail clients would decode a name that looks like a MIME encoded word.
    message["Subject"] = f"[Sublet] {printable(subject)}".replace("=?", "= ?")
    message["From"], message["To"] = sender, ", ".join(to)
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = f"<sublet.{message_id}@{parseaddr(sender)[1].rpartition('@')[2]}>"
    message["Auto-Submitted"] = "auto-generated"
    message.set_content(text, cte="quoted-printable")
    return message


def password(settings: Mail) -> str | None:
    return http_client.read_secret("mail.password_file", settings.password_file)


def send(message: EmailMessage, recipients: Sequence[str], settings: Mail, tls: ssl.SSLContext) -> None:
    """Send a mail. It has failed if the server does not take it for the first recipient."""
    try:
        with closing(_connect(settings, tls)) as server:
            if settings.tls == "starttls":
                server.starttls(context=tls)
            if settings.user:
                server.login(settings.user, password(settings) or "")
            refused = server.send_message(message, parseaddr(settings.sender or "")[1], recipients)
            with suppress(OSError):  # the server has already accepted the mail
                server.quit()
    except smtplib.SMTPRecipientsRefused as error:
        refused = error.recipients
    except (OSError, UnicodeError) as error:
        raise SubletError(f"the mail server did not take it ({error}); check the mail settings") from None
    if answer := refused.get(recipients[0]):
        code, text = answer
        error_type = Undeliverable if code >= 500 else SubletError
        raise error_type(f"the mail server refused the address ({code} {text.decode(errors='replace')})")


def _connect(settings: Mail, tls: ssl.SSLContext) -> smtplib.SMTP:
    host, port = split_address(settings.smtp or "")
    if settings.tls == "tls":
        return smtplib.SMTP_SSL(host, port, timeout=http_client.TIMEOUT_SECONDS, context=tls)
    return smtplib.SMTP(host, port, timeout=http_client.TIMEOUT_SECONDS)
