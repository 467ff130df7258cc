"""Lets Codex's terminal interface (TUI) see one scope, and ask no more of it than a sender can.

A TUI that was attached to the app-server itself could lift the sandbox, rewrite the config and read
every scope. So this proxy poses as the app-server. It passes on only reads, and Codex's
notifications about the one thread. What the operator types joins the scope's queue through the
`Console`. The TUI never loads the thread, since that would load it without its sandbox.
"""

import json
import time
from collections.abc import Callable
from functools import partial
from uuid import uuid4

import anyio
from aiohttp import WSMsgType, web

from connector_codex import commands
from connector_codex.app_server import AppServer, AppServerError, Json, Refused
from connector_codex.host.control.console import Console
from connector_codex.host.control.keys import ControlKeys
from connector_codex.host.request import Reply, ScopeId, well_formed
from connector_codex.host.store.requests import Requests
from connector_codex.host.store.scopes import Threads
from connector_codex.system.tasks import background

MAX_BEHIND = 2_000
"""The most messages that may wait for a suspended TUI. After that it must reconnect."""

_NOT_HERE = "That cannot be done through `cotal-codex attach`."
_NO_SHELL = "That would run outside the sandbox. Ask Codex to run it."
_TEXT_ONLY = "Only the text was sent."
_REFUSED = -32601

_OF_THE_ACCOUNT = {"account/read", "model/list", "configRequirements/read"}
_OF_THE_THREAD = {"thread/read", "thread/turns/list", "thread/items/list"}
_EMPTY_LISTS = {"skills/list", "hooks/list", "thread/list", "thread/loaded/list"}


class TuiProxy:
    """One TUI's connection. It keeps to the scope of the first thread that the TUI names."""

    def __init__(
        self,
        server: AppServer,
        console: Console,
        threads: Threads,
        requests: Requests,
        keys: ControlKeys,
    ) -> None:
        self._server = server
        self._console = console
        self._threads = threads
        self._requests = requests
        self._out, self._outgoing = anyio.create_memory_object_stream[Json](MAX_BEHIND)
        self._keys = keys
        self._connected = anyio.CancelScope()
        self._scope: ScopeId | None = None
        self._thread = ""
        """The id that the TUI knows. It stays the same when the scope gets another thread."""
        self._is_showing = False
        self._live: str | None = None
        self._expects_a_turn = False
        self._typed: dict[str, Json] = {}
        """By open request, the item in which the TUI expects to see its input come back."""

    async def serve(self, socket: web.WebSocketResponse) -> None:
        """Relay until either side has gone. The TUI reconnects by itself."""

        async def write() -> None:
            async for message in self._outgoing:
                await socket.send_str(json.dumps(message))

        async def read() -> None:
            async for frame in socket:
                if frame.type is WSMsgType.TEXT:
                    await self._read(frame.json())
            self._connected.cancel()

        with (
            self._connected,
            self._out,
            self._outgoing,
            self._server.tapped(self._forward_notification),
        ):
            try:
                async with background() as tasks:
                    tasks.start_soon(write)
                    tasks.start_soon(read)
                    await self._server.closed()
            finally:
                self._stop_listening()

    async def _read(self, message: Json) -> None:
        if "id" not in message or "method" not in message:
            return
        try:
            result, then = await self._answer(message["method"], message.get("params") or {})
        except AppServerError as error:
            self._send({"id": message["id"], "error": {"code": _REFUSED, "message": str(error)}})
        else:
            self._send({"id": message["id"], "result": result})
            if then:
                then()

    async def _answer(self, method: str, params: Json) -> tuple[Json, Callable[[], None] | None]:
        """Return the result of a call, and what to do once the TUI has that result."""
        if method == "initialize":
            return self._server.greeting, None
        if method in _EMPTY_LISTS:
            return {"data": [], "nextCursor": None}, None
        if method in _OF_THE_ACCOUNT:
            return await self._server.relay(method, params), None
        scope = self._scope_of(params.get("threadId"))
        match method:
            case _ if method in _OF_THE_THREAD:
                return await self._look_up(method, params), None
            case "thread/resume":
                return await self._resume(scope), None
            case "thread/unsubscribe":
                return {"status": "unsubscribed"}, None
            case "turn/start":
                self._expects_a_turn = True
                return {"turn": _turn()}, partial(self._say, scope, params)
            case "turn/steer":
                return {"turnId": params["expectedTurnId"]}, partial(self._say, scope, params)
            case "turn/interrupt":
                return {}, partial(self._interrupt, scope, params["turnId"])
            case "thread/compact/start":
                self._expects_a_turn = True
                return {}, partial(self._ask, scope, "", commands.Compact, {})
            # An error in answer to any of these would make the interface exit.
            case "thread/shellCommand":
                return {}, partial(self._tell, _NO_SHELL)
            case "thread/backgroundTerminals/clean":
                return {}, partial(self._tell, f"To end its commands: cotal-codex cancel {scope}")
            case "review/start":
                review = {"turn": _turn(), "reviewThreadId": self._thread}
                return review, partial(self._tell, "Ask for the review in a message.")
        raise Refused(_REFUSED, _NOT_HERE)

    def _scope_of(self, thread: object) -> ScopeId:
        if self._scope is None and isinstance(thread, str):
            scopes = (
                each for each, _ in self._threads.all() if self._keys.thread_of(each) == thread
            )
            self._scope, self._thread = next(scopes, None), thread
        if self._scope is None or thread != self._thread:
            raise Refused(_REFUSED, _NOT_HERE)
        return self._scope

    @property
    def _current_thread(self) -> str | None:
        return self._threads.of(self._scope).id if self._scope else None

    async def _look_up(self, method: str, params: Json) -> Json:
        if not (thread := self._current_thread):
            raise Refused(_REFUSED, "This conversation has no thread until its next turn.")
        result = await self._server.relay(method, params | {"threadId": thread})
        if "thread" in result:
            result["thread"]["id"] = self._thread
        return result

    async def _resume(self, scope: ScopeId) -> Json:
        thread = (await self._look_up("thread/read", {}))["thread"]
        turns = await self._look_up("thread/turns/list", {"limit": 1})
        items = await self._look_up("thread/items/list", {"limit": 1, "sortDirection": "desc"})
        self._is_showing = True
        running = (each["id"] for each in turns["data"] if each["status"] == "inProgress")
        self._live = next(running, None)
        saved = self._threads.of(scope)
        return {
            "thread": thread,
            "turnsBackwardsCursor": turns.get("backwardsCursor"),
            "itemsBackwardsCursor": items.get("backwardsCursor"),
            "model": saved.chosen_model or saved.model,
            "modelProvider": thread["modelProvider"],
            "cwd": saved.cwd or thread["cwd"],
            "approvalPolicy": "never",
            "approvalsReviewer": "user",
            "sandbox": {"type": "externalSandbox"},
        }

    def _say(self, scope: ScopeId, params: Json) -> None:
        texts = [part for part in params["input"] if part["type"] == "text"]
        if len(texts) < len(params["input"]):
            self._show(_TEXT_ONLY, self._live or "")
        echo = {"clientId": params.get("clientUserMessageId"), "content": params["input"]}
        self._ask(scope, well_formed("\n".join(part["text"] for part in texts)), None, echo)

    def _ask(
        self, scope: ScopeId, text: str, command: type[commands.AnyCommand] | None, echo: Json
    ) -> None:
        self._typed[self._console.ask(scope, text, command, self._hear)] = echo

    def _interrupt(self, scope: ScopeId, turn: str) -> None:
        if self._live:  # The TUI will see the turn end, and sends again what the turn has not read.
            self._stop_listening()
        self._console.interrupt(scope, turn)

    def _stop_listening(self) -> None:
        while self._typed:
            self._console.stop_listening(self._typed.popitem()[0])

    def _hear(self, reply: Reply) -> None:
        """Show a reply if it is a notice.

        The TUI has seen answers and progress from Codex itself.
        """
        for key in reply.closes:
            self._typed.pop(key, None)
        if reply.type == "notice" and reply.outcome and self._expects_a_turn:
            self._tell(reply.text)
        elif reply.type == "notice":
            self._show(reply.text, self._live or "")

    def _tell(self, text: str) -> None:
        """Show a notice, in a made-up turn if none is running: the TUI waits for one to end."""
        turn, self._expects_a_turn = _turn(), False
        if not self._live:
            self._notify("turn/started", turn=turn)
        self._show(text, self._live or turn["id"])
        if not self._live:
            self._notify("turn/completed", turn=turn | {"status": "completed"})

    def _show(self, text: str, turn: str) -> None:
        """Show a notice as a remark of the model's, since the TUI folds warnings away."""
        item = {"type": "agentMessage", "id": str(uuid4()), "phase": "commentary"}
        item["text"] = f"cotal-codex: {text}"
        self._notify("item/completed", turnId=turn, item=item, completedAtMs=int(time.time() * 1e3))

    def _forward_notification(self, method: str, params: Json) -> None:
        thread = params.get("threadId")
        if not (self._is_showing and thread and thread == self._current_thread):
            return
        match method, params:
            case "turn/started", {"turn": {"id": turn}}:
                self._live, self._expects_a_turn = turn, False
            case "turn/completed", _:
                self._live = None
            case _, {"item": {"type": "userMessage", "clientId": str(batch)} as item}:
                for request in self._requests.sent_as(batch):
                    params = params | {"item": item | self._typed.get(request.key, {})}
            case "thread/reverted" | "thread/deleted", _:
                return
        self._notify(method, **params)

    def _notify(self, method: str, **params: object) -> None:
        self._send({"method": method, "params": params | {"threadId": self._thread}})

    def _send(self, message: Json) -> None:
        try:
            self._out.send_nowait(message)
        except anyio.WouldBlock:
            self._connected.cancel()


def _turn() -> Json:
    return {"id": str(uuid4()), "items": [], "status": "inProgress"}
