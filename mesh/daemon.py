"""Requests to the delivery daemon, which only an authenticated mesh has."""

import uuid

from mesh import jetstream
from mesh.connection import Connection
from mesh.delivery import Delivery
from mesh.errors import MeshError, NoResponders, Unavailable
from mesh.jetstream import Json
from mesh.member import ResolvedMember
from mesh.session import BrokerSession
from mesh.wire import decode, encode

NOTICE_KEYS = frozenset({"cotalAnycastNotice", "cotalMentionNotice"})
JOIN_WAIT = 25


class Daemon:
    def __init__(self, connection: Connection, identity: ResolvedMember) -> None:
        self._connection = connection
        self._space = connection.space
        self._identity = identity

    async def join(self, channel: str) -> object:
        """Ask for copies of a channel's posts. Returns the membership's generation."""
        granted = await self._control("durableJoin", {"channel": channel}, JOIN_WAIT)
        if granted.get("durable") is not True:
            raise Unavailable(f"The daemon keeps no copies of #{channel}: {granted.get('reason')}.")
        return granted.get("generation")

    async def leave(self, channel: str, generation: object) -> None:
        uid = self._identity.member.lifecycle_uid
        membership = {"channel": channel, "generation": generation, "lifecycleUid": uid}
        await self._control("durableLeave", membership)

    async def take(self, session: BrokerSession, role: str, delivery: Delivery, epoch: str) -> Json:
        request = {"seq": delivery.sequence, "id": delivery.message.id, "count": delivery.count}
        return await self._ask(session, f"take.{role}", request | {"epoch": epoch})

    async def sent(self, delivery: Delivery) -> bool:
        """Whether this is a notice from the daemon. Anyone can write one that looks the part."""
        data = (part.data for part in delivery.message.parts if isinstance(part.data, dict))
        if not self._connection.access.authenticated or all(map(NOTICE_KEYS.isdisjoint, data)):
            return False
        try:
            lease = await jetstream.get(self._connection.latest, self._space.delivery, "lease.0")
            return lease is not None and decode(lease.value).get("holder") == delivery.sender
        except MeshError:
            return False

    async def _control(self, op: str, args: Json, wait: float = 0) -> Json:
        session = await self._connection.session()
        answer = await self._ask(session, "ctl.delivery", {"op": op, "args": args}, wait)
        if answer.get("ok") is not True or not isinstance(data := answer.get("data"), dict):
            raise Unavailable(f"The delivery daemon refused {op}: {answer.get('error')}.")
        return data

    async def _ask(self, session: BrokerSession, rail: str, request: Json, wait: float = 0) -> Json:
        principal, name = self._identity.principal, self._identity.member.name
        subject = f"{self._space.prefix}.{rail}.{principal}"
        body = encode(request | {"from": {"id": principal, "name": name}})
        # The daemon answers only below the caller's own subject, never to an ordinary inbox.
        reply = f"{subject}.reply.{uuid.uuid4()}"
        try:
            answer = await session.request_many(subject, body, reply=reply, take=bool, wait=wait)
        except NoResponders:
            raise Unavailable("No delivery daemon is running on this mesh.") from None
        return decode(answer.body)
