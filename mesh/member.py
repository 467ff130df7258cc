"""Who joins: what the caller asks to be, and what its credentials make of that."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from mesh import names
from mesh.access import Access, Invitation, UserAuth
from mesh.creds import Grants
from mesh.errors import Invalid
from mesh.tasks import log

Kind = Literal["agent", "endpoint"]


@dataclass(frozen=True)
class Member:
    name: str
    kind: Kind = "agent"
    """A person's client is an `endpoint`."""
    role: str | None = None
    actor: str | None = None
    """This and `lifecycle_uid` name the inbox. Both come from the creds, or are drawn at random."""
    lifecycle_uid: str | None = None
    channels: tuple[str, ...] = ()
    may_read: tuple[str, ...] | None = None
    """Patterns of the channels that it may read. None means whatever the credentials allow."""
    may_post: tuple[str, ...] | None = None
    description: str | None = None
    tags: tuple[str, ...] = ()
    meta: Mapping[str, str] = field(default_factory=dict)
    environment: str | None = None
    channel_modes: Mapping[str, str] = field(default_factory=dict)
    attention: Literal["dnd"] | None = None
    """`dnd` tells others that only DMs, anycasts and mentions wake it, and not every post."""
    inbox_expiry: float | None = 600
    """Seconds after which an open mesh drops the inbox of a member that is away. None is never."""
    inbox_since: float | None = None
    """Where an inbox starts if an open mesh has lost it, in epoch seconds. None is now."""
    role_from_creds: bool = True
    """Whether a member that names no role holds that of its creds, where they show just one."""

    def __post_init__(self) -> None:
        names.check_display_name(self.name)
        if self.kind not in ("agent", "endpoint"):
            raise Invalid(f"{self.kind!r} is not a kind of member: use `agent` or `endpoint`.")
        for grammar, value in (
            (names.ROLE, self.role),
            (names.ACTOR, self.actor),
            (names.LIFECYCLE_UID, self.lifecycle_uid),
        ):
            if value is not None:
                grammar.check(value)
        for pattern in (*self.channels, *(self.may_read or ()), *(self.may_post or ())):
            names.CHANNEL_PATTERN.check(pattern)
        _check_within(self.channels, self.may_read, "This member may not read")


@dataclass(frozen=True)
class ResolvedMember:
    """A member with every blank filled in."""

    owner: str
    member: Member

    @property
    def principal(self) -> str:
        return f"{self.owner}.{self.member.actor}"

    @property
    def has_inbox(self) -> bool:
        return self.member.lifecycle_uid is not None

    def consumer(self, kind: str) -> str:
        return f"{kind}_{self.owner}-{self.member.actor}-{self.member.lifecycle_uid}"


def identify(access: Access, member: Member, grants: Grants | None) -> ResolvedMember:
    if grants:
        return _from_grants(access, member, grants)
    if isinstance(access.auth, UserAuth):
        _check_agrees("actor id", member.actor, access.auth.actor)
        if member.lifecycle_uid is None:
            raise Invalid("User mode needs the agent's lifecycle uid: set COTAL_LIFECYCLE_UID.")
        return ResolvedMember(access.auth.owner, replace(member, actor=access.auth.actor))
    if isinstance(access.auth, Invitation):
        member = _as_invited(member, access.auth)
    actor = member.actor or secrets.token_hex(16)
    uid = member.lifecycle_uid or secrets.token_hex(16)
    return ResolvedMember(names.LOCAL_OWNER, replace(member, actor=actor, lifecycle_uid=uid))


def _as_invited(member: Member, invitation: Invitation) -> Member:
    """Give a member the name and actor that the gateway will put on whatever it sends."""
    role = member.role
    if role not in (None, invitation.role):
        raise Invalid(
            f"This invitation is not for the role {role}. "
            f"Ask the host for one from `cotal-codex invite {invitation.name} --role {role}`."
        )
    if member.kind == "agent" and member.role_from_creds:
        role = invitation.role
    return replace(member, name=invitation.name, actor=invitation.actor, role=role)


def _from_grants(access: Access, member: Member, grants: Grants) -> ResolvedMember:
    _check_agrees("space", names.space_token(access.space), grants.space)
    _check_agrees("actor id", member.actor, grants.actor)
    _check_agrees("lifecycle uid", member.lifecycle_uid, grants.lifecycle_uid)
    reads = (*member.channels, *(member.may_read or ()))
    _check_within(reads, grants.readable, "The credentials may not read")
    _check_within(member.may_post or (), grants.postable, "The credentials may not post to")
    resolved = replace(
        member,
        role=_role_of(member, grants),
        actor=grants.actor,
        lifecycle_uid=grants.lifecycle_uid,
        may_read=grants.readable if member.may_read is None else member.may_read,
        may_post=grants.postable if member.may_post is None else member.may_post,
    )
    return ResolvedMember(grants.principal.partition(".")[0], resolved)


def _role_of(member: Member, grants: Grants) -> str | None:
    if member.role is not None:
        if member.role not in grants.roles:
            _check_agrees("role", member.role, " or ".join(grants.roles))
        return member.role
    if not member.role_from_creds:
        return None
    if len(grants.roles) > 1:
        cause = "The credentials show several roles. Name the one to hold, as with --role."
        log.warning("mesh.no_role", cause=cause, roles=grants.roles)
    return grants.role


def _check_agrees(what: str, asked: str | None, granted: str | None) -> None:
    if asked is not None and asked != granted:
        held = f"the {what} {granted!r}" if granted else f"no {what}"
        raise Invalid(
            f"The credentials are for {held}, not {asked!r}. Drop that setting, or mint others."
        )


def _check_within(wanted: tuple[str, ...], allowed: tuple[str, ...] | None, refusal: str) -> None:
    for channel in wanted:
        if not names.covers(allowed, channel):
            choice = ", ".join(allowed or ()) or "none"
            raise Invalid(
                f"{refusal} #{channel} (allowed: {choice}). Leave it out, or have it granted."
            )
