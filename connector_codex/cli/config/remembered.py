"""The invitation that last let this person in, so that they give its link only once."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from connector_codex.state import write_whole
from mesh import Invalid, Invitation, Link, device


def remembered_link() -> Link | None:
    with suppress(OSError, UnicodeError, Invalid):
        return Link.parse((device.folder() / "link").read_text(encoding="utf-8"))
    return None


def remembered_once_accepted(link: Link) -> Link:
    """Return a link that is saved when the gateway accepts it. A reusable one is never saved."""
    auth = link.access.auth
    if not isinstance(auth, Invitation) or auth.machine is None:
        return link
    auth = replace(auth, on_accepted=partial(_remember, link))
    return replace(link, access=replace(link.access, auth=auth))


def _remember(link: Link) -> None:
    if remembered_link() != link:
        with suppress(OSError):  # The next command then asks for the link again.
            write_whole(device.folder() / "link", str(link))
