"""The channels that we are in: those that the broker lets us read, and those that are durable."""

from functools import partial

import anyio

from mesh.connection import Connection
from mesh.daemon import Daemon
from mesh.member import Member
from mesh.names import CHANNEL, covers
from mesh.registry import policy_for
from mesh.tasks import Signal, log, retry_until_done

LONGEST_PAUSE = 30


class Memberships:
    def __init__(self, connection: Connection, member: Member) -> None:
        self.joined = tuple(dict.fromkeys(member.channels))
        self.refused: tuple[str, ...] = ()
        self.durable: set[str] = set()
        """The channels whose posts the daemon has agreed to keep copies of for us."""
        self._connection = connection
        self._may_read = member.may_read
        self._changed = Signal()

    def may_read(self, channel: str) -> bool:
        grants = self._connection.login.grants
        granted = grants is None or covers(grants.readable, channel)
        refused = covers(self.refused, channel) and not covers(self.joined, channel)
        return granted and covers(self._may_read, channel) and not refused

    def note_refusal(self, subject: str) -> None:
        """The broker may refuse a subscription at any time, and that ends the join."""
        for channel in self.joined:
            if self._connection.space.channel_filter(channel).lower() == subject:
                log.warning("mesh.channel_refused", channel=channel)
                self.joined = tuple(other for other in self.joined if other != channel)
                self.refused += (channel,)
                self._changed.fire()

    async def keep_durable(self, daemon: Daemon) -> None:
        async with anyio.create_task_group() as tasks:
            for channel in self.joined:
                # The daemon serves a channel or a family such as `team.>`, and no other pattern.
                if CHANNEL.fits(channel.removesuffix(".>")):
                    tasks.start_soon(self._keep, daemon, channel)

    async def _keep(self, daemon: Daemon, channel: str) -> None:
        join = partial(self._join, daemon, channel)
        generation = await retry_until_done(
            "mesh.backstop_missing", join, longest_pause=LONGEST_PAUSE
        )
        if channel not in self.durable:
            return
        log.info("mesh.backstop_ready", channel=channel)
        while channel in self.joined:
            await self._changed.wait()
        self.durable.remove(channel)
        leave = partial(daemon.leave, channel, generation)
        await retry_until_done("mesh.leave_delayed", leave, longest_pause=LONGEST_PAUSE)

    async def _join(self, daemon: Daemon, channel: str) -> object:
        session = await self._connection.session()
        policy = await policy_for(session, self._connection.space, channel)
        if not policy.durable or channel not in self.joined:
            return None
        generation = await daemon.join(channel)
        self.durable.add(channel)
        return generation
