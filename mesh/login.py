"""What each dial presents to the broker, and when there is something fresher to present.

Only the broker's clock says when a token ends, so ours never keeps one from being presented.
"""

import math
import random
import secrets
import subprocess
from datetime import UTC, datetime
from typing import Any

import anyio
from anyio.abc import ByteReceiveStream

from mesh import device
from mesh.access import Access, Creds, Invitation, Password, Token, UserAuth
from mesh.clock import BrokerClock
from mesh.creds import CredsFile, Grants, Jwt
from mesh.errors import Denied, Invalid, MeshError
from mesh.names import LOCAL_OWNER
from mesh.tasks import log, retry_until_done

BEARER_TIMEOUT = 30
BEARER_MAX_BYTES = 64 * 1024
SHORTEST_WAIT = 0.25
LONGEST_WAIT = 60


class Login:
    """A login with no credentials, or with a secret that all members share."""

    grants: Grants | None = None
    refusal_is_final = False
    """Whether dialling again after a refusal is of no use."""

    def __init__(self, name: str, secret: Token | Password | None = None) -> None:
        self.name = f"cotal:{name}"
        self.connection_id = secrets.token_hex(16)
        self.clock = BrokerClock()
        self._secret = secret

    async def options(self) -> dict[str, Any]:
        """Arguments for nats-py's `connect`."""
        match self._secret:
            case Token(value):
                return {"token": value}
            case Password(user, password):
                return {"user": user, "password": password}
        return {}

    async def renewed(self) -> None:
        """Return once the connection should move to fresher credentials."""
        await anyio.sleep_forever()

    def consumer_name(self, kind: str) -> str:
        """Draw a name for a consumer that lasts no longer than the session."""
        return f"{kind}_{secrets.token_hex(8)}"

    def accepted(self) -> None:
        """Note that the broker has accepted a dial."""

    def refused(self, denial: Denied) -> Denied:
        """Note that the broker has refused a dial, and return the best account of why."""
        return denial

    def _expired(self, jwt: Jwt) -> bool:
        return jwt.expires is not None and jwt.expires <= self.clock.now()

    def _explained(self, denial: Denied, creds: CredsFile) -> Denied:
        return _expiry_of(creds) if self._expired(creds.jwt) else denial

    async def _sleep_through(self, jwt: Jwt, share: float) -> None:
        """Sleep until `share` of the token's life is over."""
        if jwt.expires is None:
            await anyio.sleep_forever()
            return
        await self.clock.known.wait()
        issued = jwt.issued or self.clock.now()
        await anyio.sleep(SHORTEST_WAIT)
        while (left := issued + share * (jwt.expires - issued) - self.clock.now()) > 0:  # noqa: ASYNC110
            await anyio.sleep(min(left, LONGEST_WAIT))  # The clock may be set meanwhile.


class InvitationLogin(Login):
    refusal_is_final = True

    def __init__(self, invitation: Invitation) -> None:
        password = f"{invitation.ticket}.{device.proof(invitation.ticket)}"
        super().__init__(invitation.name, Password(invitation.actor, password))
        self.connection_id = invitation.actor
        self._invitation = invitation

    def consumer_name(self, kind: str) -> str:
        # The gateway tells whose a consumer is by its name.
        return f"{kind}_{LOCAL_OWNER}-{self._invitation.actor}-{secrets.token_hex(8)}"

    def accepted(self) -> None:
        if self._invitation.on_accepted:
            self._invitation.on_accepted()


class CredsLogin(Login):
    grants: Grants

    def __init__(self, name: str, auth: Creds) -> None:
        super().__init__(name)
        self._creds = CredsFile.read(auth.path)
        self._complaint = ""
        self.grants = Grants.of(self._creds)
        self.connection_id = self._creds.nkey

    async def options(self) -> dict[str, Any]:
        self._reread()
        return _signed_with(self._creds)

    async def renewed(self) -> None:
        held = self._creds.jwt
        await self._sleep_through(held, 0.75)
        while not self._reread():
            left = (held.expires or 0) - self.clock.now()
            await anyio.sleep(min(max(left / 4, SHORTEST_WAIT), LONGEST_WAIT))

    def refused(self, denial: Denied) -> Denied:
        return self._explained(denial, self._creds)

    def _reread(self) -> bool:
        """Adopt the file if it was re-signed. What we hold outlives a half-written file."""
        try:
            creds = CredsFile.read(self._creds.path)
            grants = self._successor(creds)
        except MeshError as error:
            if str(error) != self._complaint:
                log.warning("mesh.creds_ignored", cause=str(error))
            self._complaint = str(error)
            return False
        changed = creds != self._creds
        self._creds, self.grants, self._complaint = creds, grants, ""
        return changed

    def _successor(self, creds: CredsFile) -> Grants:
        new, old = Grants.of(creds), self.grants
        if (creds.nkey, new.lifecycle_uid) != (self._creds.nkey, old.lifecycle_uid):
            raise Invalid(f"{creds.path} now holds another identity. Restart to take it on.")
        if self._expired(creds.jwt) and not self._expired(self._creds.jwt):
            raise _expiry_of(creds)
        return new


class BearerLogin(Login):
    def __init__(self, auth: UserAuth) -> None:
        super().__init__(auth.actor)
        self._auth = auth
        self._bearer: Jwt | None = None
        self._was_refused = False
        # The auth callout reads the name to learn which inbox to grant, and allows it 120 chars.
        self.name = self.connection_id = f"{auth.owner}-{auth.actor}-{secrets.token_hex(12)}"

    async def options(self) -> dict[str, Any]:
        self._sentinel = CredsFile.read(self._auth.sentinel)
        if self._bearer is None:
            self._bearer = await self._fetch()
        elif self._was_refused or self._is_stale:
            self._bearer = await self._fetch_patiently()
        self._was_refused = False
        return _signed_with(self._sentinel) | {"token": self._bearer.text}

    async def renewed(self) -> None:
        assert self._bearer
        # At random, so that agents that started together do not all renew together.
        await self._sleep_through(self._bearer, random.uniform(0.5, 0.8))
        self._bearer = await self._fetch_patiently()

    def refused(self, denial: Denied) -> Denied:
        self._was_refused = True
        return self._explained(denial, self._sentinel)

    @property
    def _is_stale(self) -> bool:
        return (
            self._bearer is not None and self.clock.known.is_set() and self._expired(self._bearer)
        )

    async def _fetch_patiently(self) -> Jwt:
        return await retry_until_done("mesh.bearer_failed", self._fetch, longest_pause=LONGEST_WAIT)

    async def _fetch(self) -> Jwt:
        try:
            bearer = Jwt.parse(await _run(self._auth.bearer_command))
        except Invalid:
            raise Denied("The bearer command printed no JWT. Run it by hand to see why.") from None
        owner, actor = self._auth.owner, self._auth.actor
        if (bearer.claim("sub"), bearer.claim("act", "actor")) != (owner, actor):
            raise Denied(f"The bearer command's token is not for {owner}.{actor}. Log in again.")
        # After a refusal the same one is worth another try: the fault may have been the broker's.
        is_spent = bearer == self._bearer and (self._is_stale or not self._was_refused)
        if is_spent or (bearer.expires or math.inf) <= (bearer.issued or 0):
            raise Denied("The bearer command printed no fresh token. Log in again.")
        return bearer


def login_for(access: Access, name: str) -> Login:
    match access.auth:
        case Creds() as creds:
            return CredsLogin(name, creds)
        case UserAuth() as user:
            return BearerLogin(user)
        case Invitation() as invitation:
            return InvitationLogin(invitation)
        case secret:
            return Login(name, secret)


def _signed_with(creds: CredsFile) -> dict[str, Any]:
    return {"user_jwt_cb": creds.jwt.text.encode, "signature_cb": creds.sign}


def _expiry_of(creds: CredsFile) -> Denied:
    when = datetime.fromtimestamp(creds.jwt.expires or 0, UTC)
    return Denied(f"{creds.path} expired on {when:%Y-%m-%d at %H:%M} UTC. Mint it again.")


async def _run(command: tuple[str, ...]) -> str:
    output, errors = bytearray(), bytearray()
    try:
        with anyio.fail_after(BEARER_TIMEOUT):
            process = await anyio.open_process(command, stdin=subprocess.DEVNULL)
            async with process, anyio.create_task_group() as tasks:
                assert process.stdout
                assert process.stderr
                tasks.start_soon(_collect, process.stdout, output)
                tasks.start_soon(_collect, process.stderr, errors)
    except TimeoutError:
        raise Denied(f"The bearer command took over {BEARER_TIMEOUT} s. Run it by hand.") from None
    except OSError as error:
        raise Denied(f"Cannot run the bearer command {command[0]}: {error.strerror}.") from None
    if process.returncode:
        said = " ".join(errors.decode(errors="replace").split())[-300:]
        raise Denied(f"The bearer command failed ({process.returncode}): {said!r}.")
    return output.decode(errors="replace").strip()


async def _collect(stream: ByteReceiveStream, into: bytearray) -> None:
    async for chunk in stream:
        into += chunk[: BEARER_MAX_BYTES - len(into)]
