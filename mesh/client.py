"""A member's whole view of a mesh."""

import uuid
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from mesh import layout, registry
from mesh.access import Access, Invitation, Token
from mesh.anycast import RoleQueue
from mesh.connection import Connection
from mesh.daemon import Daemon
from mesh.delivery import Delivery, DeliveryChecks
from mesh.durable import Durable
from mesh.endpoint import Controls, Endpoint
from mesh.errors import Denied, Disconnected, Invalid, MeshError, NotFound, TooLarge, Unavailable
from mesh.events import EventPlane
from mesh.login import login_for
from mesh.lookup import OnDemandRoster
from mesh.mailbox import Backstop, DirectInbox
from mesh.member import Member, identify
from mesh.memberships import Memberships
from mesh.message import Message, headers_for, routed
from mesh.names import Address, Channel, as_mentions, covers, is_event_channel
from mesh.posts import ChannelFeed
from mesh.presence import Condition, Heartbeat, Status
from mesh.removals import Removals
from mesh.roster import Roster, RosterWatch
from mesh.session import REQUEST_TIMEOUT, wire_size
from mesh.tasks import background, log
from mesh.turns import Turns
from mesh.wire import encode, now_ms

PUBLISH_TIMEOUT = 10
"""Seconds that `publish` waits for an outage to end. A link that is only slow has no limit."""
LEAVE_TIMEOUT = 1
MAX_SUBJECT = 3900
"""The longest subject. By default the server hangs up on a protocol line of 4096 bytes."""


@dataclass(frozen=True)
class ChannelInfo:
    name: str
    description: str | None
    joined: bool
    may_post: bool
    durable: bool
    """Whether the daemon keeps copies of its posts for us while we are away."""


@asynccontextmanager
async def connect(
    access: Access, member: Member, *, watch_roster: bool = True
) -> AsyncIterator["Client"]:
    """Join a mesh, and stay joined through any outage. Leaving hands back what is unsettled.

    Without `watch_roster`, the roster holds only what its `refresh` and `look_up` have read.
    """
    client = Client(access, member, watch_roster=watch_roster)
    async with client._connection.opened():
        try:
            async with background() as tasks:
                await client._start(tasks)
                yield client
        finally:
            with anyio.move_on_after(LEAVE_TIMEOUT, shield=True), suppress(MeshError):
                await client._hand_back()


class Client:
    """One member's connection to a mesh. `connect` makes it."""

    _tasks: TaskGroup
    _feed: ChannelFeed

    def __init__(self, access: Access, member: Member, *, watch_roster: bool) -> None:
        login = login_for(access, member.name)
        self._identity = identity = identify(access, member, login.grants)
        self._connection = connection = Connection(access, login)
        self._checks = checks = DeliveryChecks(connection.space, identity)
        self._post_list = member.may_post
        self._daemon = Daemon(connection, identity)
        self._memberships = Memberships(connection, member)
        self._heartbeat = Heartbeat(connection, identity)
        self._inbox = DirectInbox(connection, checks) if identity.has_inbox else None
        # A gateway limits each member's inboxes, and nobody can return to one with a random name.
        self._deletes_inbox = isinstance(access.auth, Invitation) and not member.lifecycle_uid
        role = identity.member.role
        self._anycasts = RoleQueue(connection, checks, self._daemon, role) if role else None
        self._backstop: Backstop | None = None
        self.principal = identity.principal
        self.member = identity.member
        self._roster_source: RosterWatch | OnDemandRoster
        if watch_roster:
            self.roster = Roster(connection.clock.now)
            self._roster_source = RosterWatch(connection, self.roster)
        else:
            self.roster = self._roster_source = OnDemandRoster(connection, identity.principal)

    @property
    def connected(self) -> bool:
        """Whether the broker is there. It is not during an outage, while the client dials again."""
        return not self._connection.latest.lost.is_set()

    @property
    def outage(self) -> str | None:
        """Why we are not connected, as a sentence. None while we are."""
        return None if self.connected else str(self._connection.refusal or "The broker is away.")

    async def until_connected(self) -> None:
        await self._connection.session()

    def broker_time(self) -> float:
        """Epoch seconds by the broker's clock, for comparing with a stored message's `sent_at`."""
        return self._connection.clock.now()

    # Sending

    def may_post(self, channel: str) -> bool:
        """Whether we may post to a channel. An event channel is never open to posts."""
        grants = self._connection.login.grants
        is_granted = not grants or covers(grants.postable, channel)
        return is_granted and covers(self._post_list, channel) and not is_event_channel(channel)

    def compose(
        self,
        to: Address,
        text: str,
        *,
        id: str | None = None,
        reply_to: str | None = None,
        context_id: str | None = None,
        mentions: Iterable[str] = (),
        extra: Mapping[str, object] | None = None,
    ) -> Message:
        """Write a message from us. `extra` adds top-level fields, which other clients ignore."""
        fields = {
            **(extra or {}),
            "id": str(uuid.uuid4()) if id is None else id,
            "ts": now_ms(),
            "space": self._connection.space.name,
            "from": {"id": self.principal, "name": self.member.name, "role": self.member.role},
            "parts": [{"kind": "text", "text": text}],
            "mentions": as_mentions(mentions),
            "replyTo": reply_to,
            "contextId": context_id,
        }
        return routed(fields, to)

    def spare(self, message: Message) -> int:
        """The bytes left under the broker's limit. Negative if the message is too large."""
        size = wire_size(encode(message.to_wire()), headers_for(message))
        return self._connection.latest.max_payload - size

    async def publish(self, message: Message, *, now_or_never: bool = False) -> None:
        """Return once the broker has stored it. After `Unavailable`, it may have all the same.

        It waits out a short outage, unless `now_or_never`.
        """
        space, address = self._connection.space, message.address
        if isinstance(address, Channel) and not self.may_post(address.name):
            raise Denied(f"{self.member.name} may not post to #{address.name}. Have it granted.")
        subject = space.subject(self.principal, address)
        if len(subject) > MAX_SUBJECT:
            raise TooLarge("The address is longer than the broker allows.")
        body, headers = encode(message.to_wire()), headers_for(message)
        deadline = anyio.current_time() + (0 if now_or_never else PUBLISH_TIMEOUT)
        while True:
            with anyio.CancelScope(deadline=deadline):
                await self.until_connected()
            if self.connected:
                with suppress(Disconnected):
                    stream = space.stream(address)
                    return await layout.store(self._connection, stream, subject, body, headers)
            if anyio.current_time() >= deadline:
                away = "The broker is away. Try again when it is back."
                raise Unavailable(str(self._connection.refusal or away))

    # Direct messages and anycasts

    @property
    def has_inbox(self) -> bool:
        """Whether we have an inbox.

        A person's one-shot credential can only send and see the roster.
        """
        return self._inbox is not None

    def inbox(self) -> AsyncIterator[Delivery]:
        """Iterate over direct messages for ever. They come in order, and at least once."""
        if self._inbox is None:
            raise Denied("These credentials have no inbox. Mint an agent's, with `--provision`.")
        self._inbox.open(self._tasks.start_soon)
        return self._inbox

    async def reclaim_inbox(self) -> None:
        """Take back now what an earlier run left unsettled, rather than when its time runs out."""
        for mailbox in (self._inbox, self._backstop):
            if mailbox:
                await mailbox.reclaim()

    async def reread_dm(self, sequence: int) -> Delivery | None:
        """Read one of our DMs again, even if it is acked. Cotal's credentials do not allow that.

        Returns None if it is not allowed, or the broker no longer has the message.
        """
        if self._inbox is None or self._connection.access.authenticated:
            return None
        return await self._inbox.reread(sequence)

    async def check_inbox(self) -> None:
        """Raise `MeshError` unless the broker answers for our inbox now."""
        if self._inbox:
            await self._inbox.check()

    async def next_anycast(self) -> Delivery:
        """Wait for one request to our role. None is asked for, or kept, outside this call."""
        if self._anycasts is None:
            raise Invalid("Only the holder of a role receives anycasts. Give the member one.")
        return await self._anycasts.next()

    async def is_daemon_notice(self, delivery: Delivery) -> bool:
        return await self._daemon.sent(delivery)

    # Channels

    @property
    def channels(self) -> tuple[str, ...]:
        return self._memberships.joined

    @property
    def joined_at(self) -> int:
        """The sequence of the last post, on any channel, before we joined."""
        return self._feed.joined_at

    @property
    def last_post_at(self) -> float:
        """The broker's date of the latest post. No mark so far stands for a later one."""
        return self._feed.last_post_at

    def still_counts(self, mark: int, last_post_at: float) -> bool:
        """Whether a mark, saved with that date, is of the broker's present store. If not, use 0."""
        return mark <= self.joined_at and self._feed.created_at <= last_post_at

    def posts(self, since: int | None = None) -> AsyncIterator[Delivery]:
        """Iterate over others' posts after the sequence `since`, or from where replay starts.

        A post can come as a history, a live and a backstop copy. Read with one iterator only.
        """
        if self._backstop:
            self._backstop.open(self._tasks.start_soon)
        return self._feed.read(since)

    async def channel_mark(self) -> int:
        """Return a `since` for the next run. `posts` has given out everything up to it."""
        return await self._feed.mark()

    async def describe_channels(self) -> list[ChannelInfo]:
        """The channels that are registered or joined."""
        described = await registry.descriptions(self._connection.latest, self._connection.space)
        return [
            ChannelInfo(
                name=name,
                description=described.get(name),
                joined=covers(self.channels, name),
                may_post=self.may_post(name),
                durable=covers(self._memberships.durable, name),
            )
            for name in sorted({*described, *self.channels})
            if not is_event_channel(name)
        ]

    # Presence

    def present(self) -> AbstractAsyncContextManager[None]:
        """Be on the roster for as long as the block runs."""
        return self._heartbeat.beating()

    def set_presence(
        self, status: Status, activity: str | None = None, condition: Condition | None = None
    ) -> None:
        self._heartbeat.set(status, activity, condition)

    async def follow_removals(self) -> Removals | None:
        """Return whom the host has removed, kept up to date. It takes an invitation or a token."""
        if not isinstance(self._connection.access.auth, Invitation | Token):
            return None
        self._tasks.start_soon((removals := Removals(self._connection)).follow)
        await removals.loaded.wait()
        return removals

    # Being watched and driven

    def events(self, log: Path | None = None) -> AbstractAsyncContextManager[EventPlane]:
        """Publish runs while the block lasts. With a `log`, the next start ends one that is cut."""
        return EventPlane(self._connection, self._identity, self._heartbeat, log).publishing()

    def serving(self, controls: Controls) -> AbstractAsyncContextManager[Turns]:
        """Serve the `agent` endpoint, if the grants allow. Turns come only while events are on."""
        return Endpoint(self._connection, self._identity, self._heartbeat, controls).serving()

    # Lifetime

    @property
    def _durables(self) -> list[Durable]:
        return [durable for durable in (self._inbox, self._backstop, self._anycasts) if durable]

    async def _start(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        for durable in self._durables:
            await durable.bind(self._connection.latest)
        self._backstop = await self._bind_backstop()
        self._feed = ChannelFeed(self._connection, self._checks, self._memberships, self._backstop)
        if self.has_inbox:
            await self._feed.join()
            tasks.start_soon(self._feed.keep_joined)
        if refused := self._memberships.refused:
            raise Denied(f"The broker refused #{refused[0]}. Leave it out, or have it granted.")
        if self._backstop:
            tasks.start_soon(self._memberships.keep_durable, self._daemon)
        for durable in self._durables:
            tasks.start_soon(durable.keep_settling)
        tasks.start_soon(self._roster_source.run)
        with anyio.move_on_after(REQUEST_TIMEOUT):
            await self._roster_source.loaded.wait()

    async def _bind_backstop(self) -> Backstop | None:
        grants = self._connection.login.grants
        if not self._connection.access.authenticated or (grants and not grants.backstop):
            return None
        backstop = Backstop(self._connection, self._checks)
        try:
            await backstop.bind(self._connection.latest)
        except (NotFound, Denied):
            if self.channels:
                log.warning("mesh.backstop_missing", cause="The mesh keeps no copies for us.")
            return None
        return backstop

    async def _hand_back(self) -> None:
        session = self._connection.latest
        await session.catch_up()  # So that what was on its way is handed back too.
        for durable in self._durables:
            await durable.hand_back(session)
        if self._inbox and self._deletes_inbox:
            await self._inbox.delete(session)
