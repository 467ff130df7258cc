"""What the operator asks of a scope. It is journalled, queued and paid for like any request."""

from collections.abc import Callable
from dataclasses import dataclass
from uuid import uuid4

import anyio

from connector_codex import commands
from connector_codex.host.conversation import events as on
from connector_codex.host.inbound.admission import Admission
from connector_codex.host.outbound.routes import ConsoleSender
from connector_codex.host.request import (
    OPERATOR,
    ByConsole,
    Reply,
    ReplyAddress,
    Request,
    ScopeId,
    Sender,
    Text,
    framed_size,
)
from connector_codex.host.scopes.runner import ScopeRunner
from connector_codex.host.store.database import Clock

_OPERATOR = Sender(principal=OPERATOR, name="the operator")


@dataclass(frozen=True)
class Console:
    admission: Admission
    replies: ConsoleSender
    runner: ScopeRunner
    now: Clock

    def ask(
        self,
        scope: ScopeId,
        text: str,
        command: type[commands.AnyCommand] | None,
        hear: Callable[[Reply], None],
    ) -> str:
        """Returns the request's key. `hear` gets what a sender would be sent."""
        key = uuid4().hex
        request = Request(
            asker=ReplyAddress(key=key, sender=_OPERATOR, route=ByConsole()),
            parts=(Text(text=text),),
            sent_at=None,
            scope=scope,
            command=command,
            size=framed_size(text),
            received_at=self.now(),
        )
        self.replies.listen(key, hear)
        self.admission.admit(request)
        return key

    async def cancel(self, scope: ScopeId) -> str:
        """Returns what its people were told, once the work has stopped."""
        send, replies = anyio.create_memory_object_stream[Reply](1)
        with send, replies:
            key = self.ask(scope, "", commands.Cancel, send.send_nowait)
            try:
                return (await replies.receive()).text
            finally:
                self.stop_listening(key)

    def stop_listening(self, key: str) -> None:
        self.replies.stop_listening(key)

    def interrupt(self, scope: ScopeId, turn: str) -> None:
        self.runner.post(scope, on.Interrupted(turn))
