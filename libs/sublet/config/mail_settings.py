"""What follows from the `mail` settings. It imports nothing at run time that deciding code may not."""

import re
from typing import TYPE_CHECKING

from sublet.contracts.destinations import MAIL_ADDRESS

if TYPE_CHECKING:
    from sublet.config.schema import Mail


def mistake(settings: "Mail") -> str | None:
    """Why no mail could be sent with these settings, if some of them do not go together."""
    if settings.smtp and not settings.sender:
        return 'mail.smtp needs mail.sender, like "Sublet <help@example.org>"'
    if bool(settings.user) != bool(settings.password_file):
        return "mail.user and mail.password_file go together; set both"
    if settings.user and settings.tls == "none":
        return 'a password is never sent in the clear; set mail.tls to "starttls" or "tls"'
    return None


def address_of(user: str, settings: "Mail") -> str | None:
    address = settings.addresses.get(user) or (settings.to or "").replace("{user}", user)
    # A user's name that is not valid in an address must not add recipients or SMTP commands.
    return address if re.fullmatch(MAIL_ADDRESS, address) else None
