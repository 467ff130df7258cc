"""Turning the text of a flag or a config key into a value.

Each function raises `ValueError` with a sentence that says what it expected. `mesh` is imported
only once a value needs it, so that `--help` does not wait for it.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from connector_codex.destinations import Destination
from connector_codex.settings import SIZE_UNITS, spell_size

_SECONDS = {"s": 1, "m": 60, "h": 3600}
_AGES = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6}
_SMALLEST = 4 * 2**20


def absolute(text: str) -> Path:
    """Make a path absolute, and keep its links: credentials are often renewed by moving one."""
    if not text.strip():
        raise ValueError("the path is empty")
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"{text} is in an unknown user's home folder") from None


def split(commas: str) -> tuple[str, ...]:
    return tuple(item for part in commas.split(",") if (item := part.strip()))


def channel_names(lists: Iterable[str]) -> tuple[str, ...]:
    """Return the names in a repeated `--channel`, each without the `#` that people often write."""
    return tuple(name.removeprefix("#") for name in split(",".join(lists)))


def positive(text: str) -> int:
    if not re.fullmatch(r"[0-9_]{1,18}", text.strip()) or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def duration(text: str, *, bare_unit: str) -> float:
    """Return seconds. A number with no unit is in `bare_unit`."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smh]?)", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not a duration such as 90s, 45m or 2h")
    return float(match[1]) * _SECONDS[match[2] or bare_unit]


def poll(text: str) -> float:
    if (seconds := duration(text, bare_unit="s")) < 1:
        raise ValueError(f"{text!r} is less than a second")
    return seconds


def site(text: str) -> str:
    """Check a forge's address. The error does not quote it, since it may hold a password."""
    if not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[\w./~-]*)?", text):
        raise ValueError("give an address such as https://git.example.com, with no user or query")
    return text


def age(text: str) -> float:
    """Return seconds. A bare number or `m` is refused, since a wrong guess could delete a lot."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(s|min|[hdw])", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not an age such as 30min, 12h, 90d or 4w")
    return float(match[1]) * _AGES[match[2]]


def tokens(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([km]?)", re.sub("[,_]", "", text).lower())
    if not match or (count := round(float(match[1]) * _MULTIPLES[match[2]])) < 1:
        raise ValueError(f"{text!r} is not a number of tokens such as 500000, 500k or 20M")
    return count


def size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([KMGT])(?:I?B)?", text.strip().upper())
    if not match or (size := int(float(match[1]) * SIZE_UNITS[match[2]])) < _SMALLEST:
        least = spell_size(_SMALLEST)
        raise ValueError(f"{text!r} is not a size such as 500M or 20G, of {least} or more")
    return size


def host(text: str) -> str:
    try:
        destination = Destination.parse(text.strip())
    except ValueError:
        raise ValueError(
            f"{text!r} is not a host such as example.com, *.example.com, 10.1.2.3:8443 or "
            "[fd00::1]:8443, with no scheme or path. For every host, use --network"
        ) from None
    if destination.is_never_open():
        raise ValueError(f"{text!r} is this machine or link-local, which only --network opens")
    return str(destination)


@dataclass(frozen=True)
class HostAndPort:
    host: str
    port: int


def host_and_port(text: str) -> HostAndPort:
    with suppress(ValueError):
        url = urlsplit(f"//{text.strip()}")
        if url.hostname and url.port and url.netloc == text.strip() and "@" not in text:
            return HostAndPort(url.hostname, url.port)
    raise ValueError(f"{text!r} is not HOST:PORT, such as 0.0.0.0:4222 or [::1]:4222")


def word(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,128}", text):
        raise ValueError(f"{text!r} is not a single word")
    return text


def ref(text: str) -> str:
    if not re.fullmatch(r"\S+", text):
        raise ValueError(f"{text!r} is not a branch, tag or commit")
    return text


def conversation(text: str) -> str:
    from connector_codex.protocol import CONVERSATION

    if not re.fullmatch(CONVERSATION, text):
        raise ValueError(f"{text!r} is not a name of up to 64 letters, digits and . _ -")
    return text


def invited_name(text: str) -> str:
    from mesh import is_owner, is_principal

    if not re.fullmatch(r"\w[\w.-]{0,63}", text) or is_principal(text) or is_owner(text):
        raise ValueError(f"{text!r} is not a name of up to 64 letters, digits, dots and dashes")
    return text


def sender(text: str) -> str:
    from mesh import is_owner, is_principal

    if is_principal(text) or (is_owner(text) and text != "local"):
        return text
    with suppress(ValueError):
        return invited_name(text)
    raise ValueError(
        f"{text!r} is not a principal (OWNER.ACTOR), a u_… owner or an invited person's name. "
        "`cotal-codex who` lists principals"
    )


def servers(text: str) -> str:
    from mesh import Access

    with _checked_by_mesh():
        for server in split(text):
            Access((server,), "any")
    return text


def link(text: str) -> str:
    from mesh import Link

    with _checked_by_mesh():
        Link.parse(text)
    return text


def display_name(text: str) -> str:
    from mesh import Member

    with _checked_by_mesh():
        Member(text)
    return text


def role(text: str) -> str:
    from mesh import Role

    with _checked_by_mesh():
        Role(text)
    return text


def channels(text: str) -> str:
    from mesh import Member

    with _checked_by_mesh():
        Member("any", channels=channel_names([text]))
    return text


@contextmanager
def _checked_by_mesh() -> Iterator[None]:
    """Report a value that `mesh` refuses now, while its flag or key is still known."""
    from mesh import Invalid

    try:
        yield
    except Invalid as error:
        raise ValueError(str(error)) from None
