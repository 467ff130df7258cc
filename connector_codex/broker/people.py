"""The people whom the operator has invited, in `mesh/people.json` in the state folder.

A person has one actor, and a *ticket* for each invitation. The file holds only hashes. A ticket is
tied to the first machine that logs in with it, unless it is reusable. Someone who is removed stays
in the file, so that they are told so, and so that the peer refuses what they had already sent.

The commands and the gateway each change the file under its lock, and all read it afresh.
"""

import hashlib
import secrets
import time
import unicodedata
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from hmac import compare_digest
from pathlib import Path
from typing import Annotated

import structlog
from pydantic import BaseModel, Field

from connector_codex import locks
from connector_codex.errors import SetupError
from connector_codex.state import write_whole

log = structlog.get_logger()


class LoginRefused(Exception):
    """The gateway will never accept this login. The text says why, and what to do."""


class Ticket(BaseModel, defer_build=True):
    digest: str
    role: Annotated[str, Field(pattern="^[A-Za-z0-9_-]+$")] | None = None
    reusable: bool = False
    machine: str | None = None
    """The hash of the proof that the ticket's machine gives, once it has logged in."""


class Person(BaseModel, defer_build=True):
    name: str
    actor: Annotated[str, Field(pattern="^[A-Za-z0-9_]{1,64}$")]
    invited_at: float
    removed_at: float | None = None
    tickets: list[Ticket] = Field(default_factory=list)

    @property
    def principal(self) -> str:
        return f"local.{self.actor}"

    @property
    def machines(self) -> list[Ticket]:
        return [ticket for ticket in self.tickets if not ticket.reusable]

    def add_ticket(self, role: str | None, *, reusable: bool) -> str:
        """Add a ticket and return its secret, which is kept nowhere."""
        secret = secrets.token_hex(16)
        self.tickets.append(Ticket(digest=_digest(secret), role=role, reusable=reusable))
        return secret


class People(BaseModel, defer_build=True):
    everyone: list[Person] = Field(default_factory=list)

    @property
    def present(self) -> list[Person]:
        return [person for person in self.everyone if not person.removed_at]

    @property
    def removed_actors(self) -> set[str]:
        """The actors of those who were removed, apart from any that has been adopted since."""
        return {person.actor for person in self.everyone} - {each.actor for each in self.present}

    def named(self, name: str) -> Person | None:
        return next((person for person in self.present if same_name(person.name, name)), None)

    def find_or_add(self, name: str, adopted_actor: str | None) -> Person:
        """Return the person of that name. A new one gets a new actor, unless they adopt one."""
        person = self.named(name)
        holder = next((each for each in self.present if each.actor == adopted_actor), None)
        if holder and holder is not person:
            raise SetupError(f"{holder.principal} is {holder.name}'s already", "Revoke them first.")
        if person and adopted_actor and not holder:
            raise SetupError(
                f"{person.name} is {person.principal} already, and a person is one principal",
                "Revoke them first, or adopt this one under another name.",
            )
        if not person:
            actor = adopted_actor or secrets.token_hex(16)
            self.everyone.append(person := Person(name=name, actor=actor, invited_at=time.time()))
        return person

    def ticket_for(self, actor: str, secret: str, proof: str) -> tuple[Person, Ticket]:
        for person in self.everyone:
            for ticket in person.tickets:
                if person.actor != actor or not compare_digest(ticket.digest, _digest(secret)):
                    continue
                if person.removed_at:
                    raise LoginRefused("Its host has revoked your invitation.")
                if ticket.machine and not compare_digest(ticket.machine, _digest(proof)):
                    log.warning("gateway.invitation_reused", name=person.name)
                    raise LoginRefused(
                        "This invitation was used on another machine. Ask the host for one more, "
                        "and tell them if that machine is not yours."
                    )
                return person, ticket
        raise LoginRefused(
            "It takes only its own invitations. Ask its host for one from `cotal-codex invite`."
        )


class PeopleFile:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "mesh" / "people.json"
        self._parsed = b"{}", People()

    def read(self) -> People:
        """Return what the file says now, which the caller must not change."""
        try:
            content = self._path.read_bytes()
        except FileNotFoundError:
            content = b"{}"
        if content != self._parsed[0]:
            try:
                self._parsed = content, People.model_validate_json(content)
            except ValueError:
                remedy = "Restore it, or delete it and invite everyone again with --adopt."
                raise SetupError(f"{self._path} is damaged", remedy) from None
        return self._parsed[1]

    def latest(self) -> People:
        """Return what the file says now, or else what it said when it could last be read."""
        with suppress(SetupError, OSError):
            self.read()
        return self._parsed[1]

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[People]:
        with await locks.wait_to_claim(self._path.with_suffix(".lock")):
            yield (people := self.read().model_copy(deep=True))
            write_whole(self._path, people.model_dump_json(indent=2).encode(), durably=True)

    async def log_in(self, actor: str, password: str) -> tuple[Person, Ticket]:
        """Check a password, which is `TICKET.PROOF`, and tie a new ticket to that machine."""
        secret, _, proof = password.partition(".")
        person, ticket = self.read().ticket_for(actor, secret, proof)
        if not (ticket.machine or ticket.reusable):
            async with self.changing() as people:
                person, ticket = people.ticket_for(actor, secret, proof)
                ticket.machine = _digest(proof)
            log.info("gateway.invitation_redeemed", name=person.name)
        return person, ticket


@dataclass(frozen=True)
class InvitedPeople:
    """What the peer is told of the people."""

    file: PeopleFile
    operator: str
    """The operator's own principal, which their laptop may adopt. Revoking that leaves it."""

    def principal_of(self, name: str) -> str | None:
        person = self.file.latest().named(name)
        return person.principal if person else None

    def is_removed(self, principal: str) -> bool:
        actor = principal.removeprefix("local.")
        return principal != self.operator and actor in self.file.latest().removed_actors


def same_name(one: str, other: str) -> bool:
    first, second = (unicodedata.normalize("NFKC", name).casefold() for name in (one, other))
    return first == second


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
