"""A message that a person has sent, and how its replies are told from all other traffic."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import mesh
from connector_codex.errors import SetupError
from connector_codex.protocol import CHANNELS_FIELD, OPTIONS_FIELD, ReplyMark, RequestOptions
from connector_codex.text import one_line
from mesh import Address, Card, Channel, Client, Delivery, Direct, Message, Role


@dataclass(frozen=True)
class SentQuestion:
    message: Message
    asked: Direct | Role
    asked_at: float
    """The time of sending by the broker's clock, which also dates the replies."""

    @property
    def conversation(self) -> str | None:
        return (RequestOptions.of(self.message) or RequestOptions()).conversation

    def is_replied_to_by(self, delivery: Delivery) -> bool:
        reply = delivery.message
        if not self._is_from_the_asked(delivery):
            return False
        if mark := ReplyMark.of(reply):
            return self.message.id in mark.covers
        if reply.reply_to or reply.context_id:
            same_context = reply.context_id and reply.context_id == self.message.context_id
            return reply.reply_to == self.message.id or bool(same_context)
        # Some agents just write back. A role is only a claim, so that takes a known sender.
        return (
            isinstance(self.asked, Direct)
            and _channel(delivery.address) == _channel(self.message.address)
            and (delivery.source == "live" or delivery.sent_at >= self.asked_at)
        )

    def _is_from_the_asked(self, delivery: Delivery) -> bool:
        if isinstance(self.asked, Role):
            return delivery.message.sender.role == self.asked.name
        return delivery.sender == self.asked.principal


def _channel(address: Address) -> Channel | None:
    return address if isinstance(address, Channel) else None


def mark_of(message: Message) -> ReplyMark:
    """Return a message's mark. Other agents send none, so each of their replies is an answer."""
    return ReplyMark.of(message) or ReplyMark(type="answer", outcome="completed")


def is_result(mark: ReplyMark) -> bool:
    """Say whether a reply holds the result of a request, and not a remark about it."""
    return mark.type in ("answer", "message") or mark.outcome == "completed"


def conversation_at(address: Address | None, conversation: str | None) -> str | None:
    """Return the conversation to name in a message to this address.

    On a channel a name makes a topic, which all who give that name share. So one that was only
    drawn to keep a person's commands apart, such as `ask`, `ask-m2` or `chat-2`, is left out.
    """
    is_drawn = re.fullmatch(r"ask|(ask|chat)(-\d+|-m[0-9a-f]+(-\d+)?)", conversation or "")
    return None if is_drawn and isinstance(address, Channel) else conversation


def agents_named(client: Client, names: Iterable[str]) -> list[Card]:
    """Return the agents on the roster that have one of these names, and are not offline."""
    wanted = {name.lower() for name in names}
    return [
        peer.card
        for peer in client.roster.peers()
        if peer.card.kind == "agent"
        and peer.status != "offline"
        and peer.card.name.lower() in wanted
    ]


def why_unheard(agent: Card, channel: Channel) -> str | None:
    """Return why a mention there would not reach the agent. Only our peers say what they read."""
    listed = agent.meta.get(CHANNELS_FIELD)
    if not isinstance(listed, str):
        return None
    patterns = [each for each in listed.split(",") if each]
    if any(mesh.channel_matches(each, channel.name) for each in patterns):
        return None
    reads = ", ".join(f"#{each}" for each in patterns) or "no channel"
    return one_line(
        f"{agent.name} does not read #{channel.name}, so it will not answer there. It reads "
        f"{reads}. Write to it directly, or have its operator add --channel {channel.name}."
    )


def address_of(client: Client, target: str) -> Address:
    """Resolve `#channel`, `role:NAME`, or a teammate's name or principal."""
    if target.startswith("#"):
        if not any(mesh.channel_matches(joined, target[1:]) for joined in client.channels):
            raise SetupError(f"You do not read {target}. Start with --channel {target[1:]}.")
        return Channel(target[1:])
    if target.startswith("role:"):
        return Role(target.removeprefix("role:"))
    if target in client.channels and all(
        peer.card.name != target for peer in client.roster.peers()
    ):
        raise SetupError("That is a channel", f"Write #{target}.")
    return Direct(client.roster.resolve(target.removeprefix("@")))


def peer_for(client: Client, address: Direct | Role) -> Direct:
    """Pick the least busy cotal-codex peer at an address.

    Other software would ignore a request's options and attachments, and not say so.
    """
    able = [
        peer
        for peer in client.roster.peers()
        if OPTIONS_FIELD in peer.card.meta and _is_at(address, peer.card)
    ]
    if not able:
        raise SetupError(
            "Attachments, named conversations, schemas and settings need a running peer of this "
            "release of cotal-codex",
            "Ask one of those, or send plain text.",
        )
    freest = min(able, key=lambda peer: (peer.status == "offline", peer.status != "idle"))
    return Direct(freest.card.id)


def is_other_software(client: Client, address: Direct | Role) -> bool:
    """Say whether an address has teammates, none of which is a cotal-codex peer."""
    cards = [peer.card for peer in client.roster.peers() if _is_at(address, peer.card)]
    return bool(cards) and not any(OPTIONS_FIELD in card.meta for card in cards)


def _is_at(address: Direct | Role, card: Card) -> bool:
    return card.role == address.name if isinstance(address, Role) else card.id == address.principal
