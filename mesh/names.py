"""Cotal's grammar: principals, channels, roles, display names, and the three kinds of address."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from mesh.errors import Invalid

LOCAL_OWNER = "local"


@dataclass(frozen=True)
class Grammar:
    what: str
    pattern: str
    advice: str

    def fits(self, text: str) -> bool:
        return re.fullmatch(self.pattern, text) is not None

    def check(self, text: str) -> None:
        if not self.fits(text):
            raise Invalid(f"{text[:80]!r} is not a valid {self.what}: {self.advice}.")


_WORD = "[A-Za-z0-9_-]+"
_AT_MOST_4096 = r"(?=.{1,4096}\Z)"

OWNER = Grammar("owner", "local|u_[a-z2-7]{26}", "use `local`, or `u_` and 26 base32 characters")
ACTOR = Grammar("actor id", "[A-Za-z0-9_]{1,64}", "use up to 64 letters, digits and `_`")
PRINCIPAL = Grammar(
    "principal", rf"(?:{OWNER.pattern})\.[A-Za-z0-9_]+", "write owner.actor, such as local.alice"
)
LIFECYCLE_UID = Grammar(
    "lifecycle uid", "[a-z0-9]{26,32}", "use 26 to 32 lower-case letters and digits"
)
ROLE = Grammar("role", _WORD, "use letters, digits, `_` and `-`")
CHANNEL = Grammar(
    "channel",
    rf"{_AT_MOST_4096}{_WORD}(?:\.{_WORD})*",
    "use letters, digits, `_` and `-`, with dots between the parts",
)
CHANNEL_PATTERN = Grammar(
    "channel",
    rf"{_AT_MOST_4096}(?:(?:{_WORD}|\*)\.)*(?:{_WORD}|\*|>)",
    f"{CHANNEL.advice}; a part may be `*`, and the last one `>`",
)


def check_display_name(name: str) -> None:
    forbidden = re.search(r"[/\\\x00-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]", name)
    if forbidden or name != name.strip() or not 0 < len(name.encode("utf-16-le")) // 2 <= 128:
        raise Invalid(
            f"{name[:80]!r} is not a valid name: use one line of 1 to 128 characters, "
            "with no slashes and no space at either end."
        )


def is_owner(text: str) -> bool:
    return OWNER.fits(text)


def is_principal(text: str) -> bool:
    return PRINCIPAL.fits(text)


def event_channel(principal: str) -> str:
    return f"events.{principal}"


def is_event_channel(channel: str) -> bool:
    """Whether it carries an agent's runs. `events.standup` is plain chat."""
    return re.fullmatch(r"events\.\w+\.\w+", channel, re.ASCII) is not None


def space_token(space: str) -> str:
    """The space's name as subjects spell it. Upstream counts UTF-16 units, so an emoji is `__`."""
    token = re.sub(r"[^A-Za-z0-9_-]", lambda m: "__" if m[0] > "\uffff" else "_", space.strip())
    return token or "_"


def channel_matches(pattern: str, channel: str) -> bool:
    """Whether `pattern` covers `channel`, which may be a pattern too. `a.>` does not cover `a`."""
    wanted, given = pattern.split("."), channel.split(".")
    for want, part in zip(wanted, given, strict=False):
        if want == ">":
            return True
        if part == ">" or want not in ("*", part):
            return False
    return len(wanted) == len(given)


def covers(patterns: Iterable[str] | None, channel: str) -> bool:
    """Whether an access list admits `channel`. No list at all admits everything."""
    return patterns is None or any(channel_matches(pattern, channel) for pattern in patterns)


def as_mentions(names: Iterable[str]) -> tuple[str, ...]:
    cleaned = (name.strip().removeprefix("@").lower() for name in names)
    return tuple(dict.fromkeys(name for name in cleaned if name))


def mentions_in(text: str, known: Iterable[str] = ()) -> tuple[str, ...]:
    """The names that a typed text mentions with `@`, as an envelope lists them.

    A name with a space or an accent is found only if it is `known`.
    """
    whole = (
        rf"{re.escape(name)}(?![.-]*\w)" for name in sorted(known, key=len, reverse=True) if name
    )
    names = "|".join([*whole, r"[A-Za-z0-9_.-]*[A-Za-z0-9_]"])
    return as_mentions(re.findall(f"@({names})", text, re.IGNORECASE))


@dataclass(frozen=True, slots=True)
class Direct:
    """One member."""

    principal: str

    def __post_init__(self) -> None:
        PRINCIPAL.check(self.principal)


@dataclass(frozen=True, slots=True)
class Channel:
    """Everyone who reads a channel."""

    name: str

    def __post_init__(self) -> None:
        CHANNEL.check(self.name)


@dataclass(frozen=True, slots=True)
class Role:
    """Any one holder of a role."""

    name: str

    def __post_init__(self) -> None:
        ROLE.check(self.name)


Address = Direct | Channel | Role
