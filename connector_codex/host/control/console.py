"""Turns what the operator types or cancels into requests.

They are journalled, queued and paid for like any other. Only their route differs.
"""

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
    Author,
    ByConsole,
    Reply,
    ReplyAddress,
    Request,
    ScopeId,
    Text,
    framed_size,
)
from connector_codex.host.scopes.loaded import LoadedScopes
from connector_codex.host.store.database import Clock

_OPERATOR = Author(principal=OPERATOR, name="the operator")


@dataclass(frozen=True)
class Console:
    """The operator's way to make a request in any scope, and to hear its replies."""

    admission: Admission
    replies: ConsoleSender
    scopes: LoadedScopes
    now: Clock

    def ask(
        self,
        scope: ScopeId,
        text: str,
        command: type[commands.AnyCommand] | None,
        hear: Callable[[Reply], None],
        sender: Author = _OPERATOR,
    ) -> str:
        """Make a request and return its key. `hear` is called with each reply to it."""
        key = uuid4().hex
        request = Request(
            asker=ReplyAddress(key=key, sender=sender, route=ByConsole()),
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

    async def cancel(self, scope: ScopeId, only_of: Author | None = None) -> str:
        """Cancel the scope's work. Once it has stopped, return the notice that its people got."""
        send, replies = anyio.create_memory_object_stream[Reply](1)
        with send, replies:
            key = self.ask(
                scope,
                "mine" if only_of else "",
                commands.Cancel,
                send.send_nowait,
                only_of or _OPERATOR,
            )
            try:
                return (await replies.receive()).text
            finally:
                self.stop_listening(key)

    async def end_work_of(self, principal: str) -> None:
        """Stop all that runs in a person's own scopes, and on channels only what they asked for."""
        own = {scope for scope in self.scopes.names() if scope.parent == ScopeId("dm", principal)}
        on_channels = {}
        for job in self.admission.requests.open_jobs():
            if job.principal != principal:
                continue
            if job.request.scope.kind == "channel":
                on_channels[job.request.scope] = job.request.asker.sender
            else:
                own.add(job.request.scope)
        async with anyio.create_task_group() as tasks:
            for scope in own | on_channels.keys():
                tasks.start_soon(self.cancel, scope, on_channels.get(scope))

    def stop_listening(self, key: str) -> None:
        self.replies.stop_listening(key)

    def interrupt(self, scope: ScopeId, turn: str) -> None:
        self.scopes.post(scope, on.Interrupted(turn))
