"""Turns a mesh message into the records that the journal keeps."""

import json
import re
from dataclasses import dataclass

from connector_codex import commands
from connector_codex.commands import misspelling, split_command
from connector_codex.host.access import AccessRules, stable_principal
from connector_codex.host.request import (
    AttachedFile,
    AttachedImage,
    Author,
    ByMessage,
    Data,
    Incoming,
    Part,
    ReplyAddress,
    Request,
    Schema,
    ScopeId,
    Text,
    clip,
    digest,
    framed_size,
    well_formed,
)
from connector_codex.host.store.database import Clock
from connector_codex.protocol import OPTIONS_FIELD, ReplyMark, RequestOptions
from mesh import Channel, Delivery, Message, Role

_ORIGIN = re.compile(r"[0-9]-[0-9a-f]{32}")
_UNREADABLE = (
    f"This peer cannot read that message's {OPTIONS_FIELD}. Use a client of its own release."
)


@dataclass(frozen=True)
class MessageParser:
    """Reads a delivery as an `Incoming` message, or as the `Request` that it would be."""

    our_name: str
    people: AccessRules
    now: Clock

    def said(self, delivery: Delivery) -> Incoming:
        message, address = delivery.message, delivery.address
        sender = Author(
            principal=delivery.sender,
            name=clip(well_formed(message.sender.name), 128),
            role=message.sender.role and clip(well_formed(message.sender.role), 128),
            is_agent=self.people.is_agent(delivery.sender),
        )
        route = ByMessage(
            id=message.id,
            context_id=message.context_id,
            channel=address.name if isinstance(address, Channel) else None,
            role=address.name if isinstance(address, Role) else None,
        )
        return Incoming(
            asker=ReplyAddress(key=_key_of(delivery), sender=sender, route=route),
            parts=_parts_of(message),
            mentions_us=delivery.mentions_us,
            sent_at=None if delivery.source == "live" else delivery.sent_at,
        )

    def request(self, delivery: Delivery, mark: ReplyMark | None) -> Request:
        said = self.said(delivery)
        command, argument = split_command(well_formed(delivery.message.text), self.our_name)
        if mark and command in (commands.Approve, commands.Deny):
            command = None  # A model wrote this message, and no model may decide an approval.
        origin = mark.origin if mark else None
        if origin is not None and not _ORIGIN.fullmatch(origin):
            origin = f"1-{digest(origin)}"
        text, readable = said.text, RequestOptions.of(delivery.message)
        options = readable or RequestOptions()
        named = options.conversation if said.asker.route.channel else origin or options.conversation
        more = _option_parts(options, delivery.sender)
        hint = None if more else misspelling(text, self.our_name)
        return Request(
            asker=said.asker.but(
                conversation=options.conversation, interest=options.interest, files=options.files
            ),
            parts=(Text(text=argument),) if command else (*said.parts, *more),
            mentions_us=said.mentions_us,
            sent_at=said.sent_at,
            scope=_scope_of(delivery, named),
            command=command,
            hops=int(origin[0]) if origin else 0,
            size=framed_size(text),
            received_at=self.now(),
            has_schema=options.output_schema is not None and not command,
            flaw=hint if readable else _UNREADABLE,
        )


def _parts_of(message: Message) -> tuple[Part, ...]:
    """Return the message's text, data and artifacts. Extension parts are left out."""
    attached = (part for part in message.parts if part.kind in ("data", "artifact"))
    data = (json.dumps(part.to_wire(), ensure_ascii=False) for part in attached)
    return Text(text=well_formed(message.text)), *(Data(text=well_formed(each)) for each in data)


def _option_parts(options: RequestOptions, sender: str) -> list[Part]:
    parts: list[Part] = [
        (AttachedImage if each.kind == "image" else AttachedFile)(
            name=clip(well_formed(each.name), 255),
            upload=digest(sender, each.upload),
            size=each.size,
        )
        for each in options.attachments
    ]
    return (
        parts if options.output_schema is None else [*parts, Schema(source=options.output_schema)]
    )


def _scope_of(delivery: Delivery, origin: str | None = None) -> ScopeId:
    """Return the scope, by the delivery's subject. An origin only subdivides that one."""
    if isinstance(delivery.address, Channel):
        return ScopeId("channel", delivery.address.name, origin)
    return ScopeId("dm", stable_principal(delivery.sender), origin)


def _key_of(delivery: Delivery) -> str:
    """Return a key that all copies of the message share, and that no other sender can produce."""
    message, address = delivery.message, delivery.address
    scope = f"channel:{address.name}" if isinstance(address, Channel) else f"dm:{delivery.sender}"
    if message.id:
        return digest(scope, delivery.sender, message.id)
    # A live channel copy has no sequence, so there the text has to tell posts apart.
    place = message.text if isinstance(address, Channel) else delivery.sequence
    return digest(scope, delivery.sender, message.ts, place)
