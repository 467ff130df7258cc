"""Finding a mesh: from a join link, or from the official CLI's records."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import SplitResult, parse_qs, parse_qsl, quote, unquote, urlencode, urlsplit

from mesh.access import Access, Invitation, Password, Token, host_and_port
from mesh.errors import Invalid
from mesh.names import CHANNEL_PATTERN
from mesh.wire import decode

# A link may hold a secret, so no error quotes it.
_BAD_LINK = "That is not a join link: write cotal://[token@]host[:port]/space[?channel=a,b]."
_CUT_SHORT = "That invitation is not whole. Copy all of it, and put it in quotes."
_TICKET_PREFIX = "inv_"


@dataclass(frozen=True)
class Link:
    access: Access
    channels: tuple[str, ...] = ()
    peer: str | None = None
    """The name of the teammate to talk to, if the link gives one."""

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            url = urlsplit(text.strip())
            server = f"nats://{host_and_port(url)}"
        except ValueError:
            raise Invalid(_BAD_LINK) from None
        space = unquote(url.path.lstrip("/").partition("/")[0])
        if url.scheme not in ("cotal", "cotals") or not url.hostname or not space:
            raise Invalid(_BAD_LINK)
        if text.count("@") > url.netloc.count("@"):  # What would be dialled is half of a secret.
            raise Invalid(f"{_BAD_LINK} In a token, write `/` as %2F.")
        access = Access((server,), space, _auth_in(url), tls=url.scheme == "cotals")
        return cls(access, _channels_in(url), dict(parse_qsl(url.query)).get("to"))

    def __str__(self) -> str:
        """The link, with its token or password."""
        fields = {"channel": ",".join(self.channels), "to": self.peer}
        match self.access.auth:
            case Invitation() as invited:
                userinfo = f"{invited.actor}:{_TICKET_PREFIX}{invited.ticket}@"
                fields |= {"name": invited.name, "role": invited.role, "key": invited.pin}
                # This field is last and required, so that a link that was cut short is noticed.
                fields["machine"] = str(invited.machine or "any")
            case Token(value):
                userinfo = f"{quote(value, safe='')}@"
            case Password(user, password):
                userinfo = f"{quote(user, safe='')}:{quote(password, safe='')}@"
            case _:
                userinfo = ""
        url = urlsplit(self.access.servers[0])
        scheme = "cotals" if self.access.tls or url.scheme == "tls" else "cotal"
        stated = {name: value for name, value in fields.items() if value}
        query = f"?{urlencode(stated, safe=',', quote_via=quote)}" if stated else ""
        space = quote(self.access.space, safe="")
        return f"{scheme}://{userinfo}{host_and_port(url)}/{space}{query}"


def _auth_in(url: SplitResult) -> Token | Password | Invitation | None:
    if not url.username:
        return None
    if ticket := re.fullmatch(rf"{_TICKET_PREFIX}([0-9a-f]{{32}})", url.password or ""):
        return _invitation(url.username, ticket[1], dict(parse_qsl(url.query)))
    if url.password:
        return Password(unquote(url.username), unquote(url.password))
    return Token(unquote(url.username))


def _invitation(actor: str, ticket: str, fields: dict[str, str]) -> Invitation:
    machine = fields.get("machine", "")
    if "name" not in fields or not re.fullmatch("any|[1-9][0-9]{0,8}", machine):
        raise Invalid(_CUT_SHORT)
    number = None if machine == "any" else int(machine)
    return Invitation(actor, ticket, fields["name"], fields.get("role"), fields.get("key"), number)


def _channels_in(url: SplitResult) -> tuple[str, ...]:
    query = parse_qs(url.query)
    listed = (query.get("channels") or query.get("channel") or [""])[0]
    channels = tuple(name.strip() for name in listed.split(",") if name.strip())
    for channel in channels:
        CHANNEL_PATTERN.check(channel)
    return channels


def local_mesh() -> Access | None:
    """The mesh that the official CLI calls current. Its record holds no credentials."""
    home = Path(os.environ.get("COTAL_HOME") or Path.home() / ".cotal")
    try:
        current = (home / "current-mesh").read_text("utf-8-sig").strip()
    except (OSError, UnicodeError):
        return None
    for path in sorted(home.glob("meshes/*.json")):
        try:
            record = decode(path.read_text("utf-8-sig"))
        except (OSError, UnicodeError, Invalid):
            continue
        if record.get("space") == current and isinstance(server := record.get("server"), str):
            servers = tuple(each.strip() for each in server.split(","))
            return Access(servers, current, tls=record.get("tlsRequired") is True)
    return None
