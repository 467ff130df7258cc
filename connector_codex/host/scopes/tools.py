"""The `cotal_*` tools, through which the model reaches teammates under the host's identity."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, ValidationError

from connector_codex.app_server import ToolCall
from connector_codex.host.access import AccessRules
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.outbound.asks import Asks
from connector_codex.host.request import ByMessage, Request, ScopeId
from connector_codex.host.scopes.prompt import indent, label
from mesh import Address, Channel, Client, Direct, MeshError, Role, is_principal

MAX_SENDS = 10
"""The most messages that one turn may send."""
MAX_HOPS = 3
"""The most times that a request may pass from model to model.

Each DM from a model opens a new scope at another peer of ours, where no loop guard has counted yet.
Without this limit, two peers could pass a request back and forth for ever.
"""

_POSTED = "Stored by the broker. Any answer will reach you as background in a later turn."
_SENT = (
    "Stored by the broker. An answer may reach you as background in a later turn, but most agents' "
    "go to their own conversation with you. To get one here, use cotal_ask."
)

Text = Annotated[str, Field(min_length=1)]


class ToolRefused(Exception):
    """The call cannot be made. The model is told why."""


@dataclass
class Toolbox:
    """Runs one turn's tool calls, and counts what they send."""

    scope: ScopeId
    requests: list[Request]
    client: Client
    people: AccessRules
    asks: Asks
    gate: Gate
    sends: int = 0

    @property
    def hops(self) -> int:
        return max((request.hops for request in self.requests), default=0)

    async def call(self, call: ToolCall) -> None:
        try:
            if call.tool not in _TOOLS:
                raise ToolRefused("This tool no longer exists.")
            call.respond(await _TOOLS[call.tool].model_validate(call.arguments).run(self))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            call.respond(f"Bad arguments. {'; '.join(faults)}", success=False)
        except (ToolRefused, MeshError) as error:
            call.respond(str(error), success=False)

    async def teammate(self, target: str) -> str:
        """Return the principal that a name or a principal stands for."""
        client = self.client
        if not is_principal(target):
            await client.roster.refresh()
        principal = client.roster.resolve(target)
        if principal == client.principal:
            raise ToolRefused("That is you. Address a teammate, or just give your answer.")
        return principal

    def count_send(self) -> None:
        if self.hops >= MAX_HOPS:
            raise ToolRefused(
                f"This request has been passed on {MAX_HOPS} times. Answer it yourself."
            )
        if self.sends >= MAX_SENDS:
            raise ToolRefused(f"A turn may send {MAX_SENDS} messages. Put the rest in your answer.")
        self.sends += 1

    async def send(
        self,
        to: Address,
        text: str,
        *,
        mentions: Sequence[str] = (),
        reply_to: ByMessage | None = None,
    ) -> str:
        self.count_send()
        message = self.asks.compose(
            self.scope, to, text, hops=self.hops, mentions=mentions, reply_to=reply_to
        )
        await self.client.publish(message)
        return _POSTED if isinstance(to, Channel) else _SENT


class Tool(BaseModel, extra="forbid", strict=True, defer_build=True):
    """A tool's docstring and fields are what the model is shown."""

    name: ClassVar[str]

    @abstractmethod
    async def run(self, box: Toolbox) -> str: ...


class ListRoster(Tool):
    """List the teammates on the mesh, with their role, status and activity."""

    name = "cotal_roster"

    async def run(self, box: Toolbox) -> str:
        await box.client.roster.refresh()
        return _table(
            {
                "name": peer.card.name,
                "id": peer.card.id,
                "kind": peer.card.kind,
                "role": peer.card.role,
                "status": peer.status,
                "activity": peer.activity,
            }
            for peer in box.people.teammates()
            if peer.card.id != box.client.principal
        )


class ListChannels(Tool):
    """List the mesh's channels, and whether you read them and may post to them."""

    name = "cotal_channels"

    async def run(self, box: Toolbox) -> str:
        return _table(
            {"name": c.name, "about": c.description, "joined": c.joined, "may_post": c.may_post}
            for c in await box.client.describe_channels()
        )


class Send(Tool):
    """Post to a channel. Name in `mentions` the teammates whose attention you need."""

    name = "cotal_send"
    text: Text
    channel: Text | None = None
    mentions: list[Text] = []

    async def run(self, box: Toolbox) -> str:
        client = box.client
        concrete = (name for name in client.channels if not set(name) & set("*>"))
        channel = self.channel or next(filter(client.may_post, concrete), None)
        if channel is None:
            raise ToolRefused("Name a channel: you read none that you may post to.")
        address = Channel(channel.removeprefix("#"))
        if not client.may_post(address.name):
            raise ToolRefused(f"You may not post in #{address.name}. See cotal_channels.")
        names = [mention.removeprefix("@") for mention in self.mentions]
        for name in names:
            await box.teammate(name)
        return await box.send(address, self.text, mentions=names)


class Dm(Tool):
    """Send a teammate (a name or an id) a private message, without waiting for an answer."""

    name = "cotal_dm"
    to: Text
    text: Text
    reply_to: Text | None = Field(None, alias="replyTo")

    async def run(self, box: Toolbox) -> str:
        principal = await box.teammate(self.to)
        routes = (r.asker.route for r in box.requests if r.asker.sender.principal == principal)
        theirs = {route.id: route for route in routes if isinstance(route, ByMessage)}
        if self.reply_to and self.reply_to not in theirs:
            ids = json.dumps([label(id) for id in theirs])
            raise ToolRefused(
                f"Leave `replyTo` out, or name a message of theirs in this turn: {ids}."
            )
        return await box.send(
            Direct(principal), self.text, reply_to=theirs.get(self.reply_to or "")
        )


class Anycast(Tool):
    """Queue work for any one holder of a role, even if none is online."""

    name = "cotal_anycast"
    role: Text
    text: Text

    async def run(self, box: Toolbox) -> str:
        if self.role == box.client.member.role:
            raise ToolRefused("That is your own role, so it could come to you. DM another holder.")
        return await box.send(Role(self.role), self.text)


class Ask(Tool):
    """Ask a teammate (a name or an id) a question in private, and wait for the answer."""

    name = "cotal_ask"
    to: Text
    text: Text
    timeout_s: float = Field(300, gt=0, le=1800)

    async def run(self, box: Toolbox) -> str:
        principal = await box.teammate(self.to)
        if not box.people.admits(principal):
            raise ToolRefused(
                "This peer takes no messages from that teammate, so it cannot ask them."
            )
        box.count_send()
        async with box.gate.lend(box.scope):
            got = await box.asks.ask(
                box.scope, principal, self.text, hops=box.hops, timeout=self.timeout_s
            )
        if got is None:
            raise ToolRefused("No answer in time. A late one will reach you as background.")
        # The answer counts as read only now that the turn has its slot back.
        box.asks.mark_read(got)
        if not got.answered:
            raise ToolRefused(f"[notice from {principal}] {indent(got.text)}")
        return f"[answer from {principal}] {indent(got.text)}"


_TOOLS: dict[str, type[Tool]] = {
    tool.name: tool for tool in (ListRoster, ListChannels, Send, Dm, Anycast, Ask)
}


@cache
def specifications() -> list[dict[str, Any]]:
    """The tools in the form that `thread/start` takes."""
    schemas = {name: tool.model_json_schema() for name, tool in _TOOLS.items()}
    return [
        {
            "type": "function",
            "name": name,
            "description": schema.pop("description"),
            "inputSchema": schema,
        }
        for name, schema in schemas.items()
    ]


def _table(rows: Iterable[dict[str, object]]) -> str:
    """Return one JSON object a line.

    Teammates chose these words, so they are clipped and escaped.
    """
    lines = (
        json.dumps({k: label(v) if isinstance(v, str) else v for k, v in row.items()})
        for row in rows
    )
    return "\n".join(lines) or "There are none."
