"""The calls that we make, and the routing of each thread's events to its listener."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import anyio
import structlog

from connector_codex.app_server import wire
from connector_codex.app_server.errors import Gone, Refused, RolloutGone
from connector_codex.app_server.events import Event, Json, PastTurn
from connector_codex.app_server.images import Picture
from connector_codex.app_server.process import spawn
from connector_codex.app_server.rpc import Responder, RpcConnection
from connector_codex.app_server.wire import Environment, HookList, OpenedThread, RateWindow
from connector_codex.errors import ungrouped

log = structlog.get_logger()

_UNLOADING_PAUSES = (0.05, 0.2, 1, 3, 10)
"""Seconds between tries at a thread that Codex is in the middle of unloading."""

_MALFORMED = (LookupError, TypeError, ValueError)


class AppServer:
    """One running `codex app-server`. Every call can raise `Refused` or `Gone`."""

    def __init__(self, connection: RpcConnection) -> None:
        self.rate_windows: dict[object, RateWindow] = {}
        """The latest that the provider's headers have said of each rate limit."""
        self.greeting: Json = {}
        """Codex's answer to `initialize`."""
        self._connection = connection
        self._taps: list[Callable[[str, Json], None]] = []
        self._call = connection.call
        self._listeners: dict[str, Callable[[Event], None]] = {}

    @property
    def pid(self) -> int:
        return self._connection.child.pid

    def listen(self, thread: str, callback: Callable[[Event], None]) -> None:
        """Pass the thread's events to `callback`, in order. It runs in the only reader task."""
        self._listeners[thread] = callback

    def unlisten(self, thread: str) -> None:
        self._listeners.pop(thread, None)

    @contextmanager
    def tapped(self, tap: Callable[[str, Json], None]) -> Iterator[None]:
        """Show `tap` every notification as it came, for a client that speaks Codex's protocol."""
        self._taps.append(tap)
        try:
            yield
        finally:
            self._taps.remove(tap)

    async def relay(self, method: str, params: Json) -> Json:
        """Make a call on behalf of another client that speaks Codex's protocol."""
        return await self._call(method, params)

    async def closed(self) -> None:
        await self._connection.closed.wait()

    async def ping(self, timeout: float | None = None) -> None:
        await self._call("thread/loaded/list", {"limit": 1}, timeout=timeout)

    async def log_in(self, api_key: str) -> None:
        await self._call("account/login/start", {"type": "apiKey", "apiKey": api_key})

    async def models(self) -> list[str]:
        return [model["model"] for model in await self._models()]

    async def default_model(self) -> str | None:
        return next((model["model"] for model in await self._models() if model["isDefault"]), None)

    async def efforts(self) -> dict[str, list[str]]:
        """List each model's reasoning efforts, with its default first."""
        return {model["model"]: wire.efforts(model) for model in await self._models()}

    async def _models(self) -> list[Json]:
        pages = [await self._call("model/list", {})]
        while cursor := pages[-1].get("nextCursor"):
            pages.append(await self._call("model/list", {"cursor": cursor}))
        return [model for page in pages for model in page["data"]]

    async def requirements(self) -> Json:
        """Return the rules that bind Codex, from the machine and the organisation together."""
        return (await self._call("configRequirements/read", None)).get("requirements") or {}

    async def config_layers(self) -> list[tuple[str, Json]]:
        """List each source of settings by its kind. An earlier one overrides a later."""
        result = await self._call("config/read", {"includeLayers": True})
        return [(layer["name"]["type"], layer["config"]) for layer in result["layers"]]

    async def hooks(self, cwd: Path) -> HookList:
        result = await self._call("hooks/list", {"cwds": [str(cwd)]})
        return HookList.model_validate(result["data"][0])

    async def run_on_the_host(self, command: Sequence[str]) -> None:
        """Run a command outside any sandbox. A Codex with no local environment refuses."""
        await self._call("command/exec", {"command": command})

    async def add_environment(self, id: str, url: str, token: str) -> None:
        """Add an executor and check it, since threads would start even if it were unreachable."""
        params = {"environmentId": id, "execServerUrl": url, "authBearerToken": token}
        await self._call("environment/add", params)
        await self._call("environment/info", {"environmentId": id})

    async def start_thread(self, settings: Json, tools: Sequence[Json]) -> OpenedThread:
        return await self._open("thread/start", {**settings, "dynamicTools": list(tools)})

    async def resume_thread(self, thread: str, settings: Json) -> OpenedThread:
        params = {**settings, "threadId": thread, "excludeTurns": True}
        for pause in _UNLOADING_PAUSES:
            try:
                return await self._open("thread/resume", params)
            except Refused as refusal:
                if "is archived" in refusal.message:
                    await self._call("thread/unarchive", {"threadId": thread})
                elif "is closing" not in refusal.message:
                    raise
            await anyio.sleep(pause)
        return await self._open("thread/resume", params)

    async def unsubscribe(self, thread: str) -> None:
        """Let Codex unload the thread. It must be resumed before its next turn."""
        await self._call("thread/unsubscribe", {"threadId": thread})

    async def unload_now(self, thread: str) -> None:
        """Unload a thread at once, which ends its scripts. Only archiving does that."""
        await self._call("thread/archive", {"threadId": thread})
        await self._call("thread/unarchive", {"threadId": thread})

    async def delete(self, thread: str) -> None:
        """Remove a thread's history from the disk, whether or not it is loaded."""
        with suppress(RolloutGone):
            await self._call("thread/delete", {"threadId": thread})

    async def threads_idle_since(self, moment: float) -> list[str]:
        """List the threads on the disk, of any provider, that have not changed since `moment`."""
        params = {"limit": 100, "modelProviders": []}
        pages = [await self._call("thread/list", params)]
        while cursor := pages[-1].get("nextCursor"):
            pages.append(await self._call("thread/list", params | {"cursor": cursor}))
        return [each["id"] for page in pages for each in page["data"] if each["updatedAt"] < moment]

    async def revert(self, thread: str, *, before: str) -> str | None:
        """Drop that turn and all later ones from a loaded thread. Returns its new rollout."""
        result = await self._call("thread/revert", {"threadId": thread, "beforeTurnId": before})
        rollout: str | None = result["thread"].get("path")
        return rollout

    async def start_turn(
        self,
        thread: str,
        text: str,
        *,
        client_id: str,
        environment: Environment,
        images: Sequence[Picture] = (),
        output_schema: Json | None = None,
        effort: str | None = None,
    ) -> str:
        """Return the turn's id. If a turn is running, this steers it and returns that one's.

        The schema is for this turn alone, but the effort stays.
        """
        params = _input(thread, text, images, client_id) | {
            "environments": [environment.selection],
            "outputSchema": output_schema,
            "effort": effort,
        }
        turn: str = (await self._call("turn/start", params))["turn"]["id"]
        return turn

    async def steer(
        self, thread: str, turn: str, text: str, *, client_id: str, images: Sequence[Picture] = ()
    ) -> None:
        params = _input(thread, text, images, client_id) | {"expectedTurnId": turn}
        await self._call("turn/steer", params)

    async def interrupt(self, thread: str, turn: str) -> None:
        """Interrupt a turn. Codex refuses before `TurnStarted`, and lets the commands run on."""
        await self._call("turn/interrupt", {"threadId": thread, "turnId": turn})

    async def use_model(self, thread: str, model: str) -> None:
        """Set the model for the thread's later turns and compactions."""
        await self._call("thread/settings/update", {"threadId": thread, "model": model})

    async def compact(self, thread: str) -> None:
        """Begin a compaction, which runs as a turn of its own and cannot be steered."""
        await self._call("thread/compact/start", {"threadId": thread})

    async def add_instructions(self, thread: str, text: str) -> None:
        content = [{"type": "input_text", "text": text}]
        item = {"type": "message", "role": "developer", "content": content}
        await self._call("thread/inject_items", {"threadId": thread, "items": [item]})

    async def recent_turns(self, thread: str, limit: int = 5) -> list[PastTurn]:
        """Read a thread's last turns from the disk, newest first. It need not be loaded."""
        params = {"threadId": thread, "limit": limit, "itemsView": "full"}
        result = await self._call("thread/turns/list", params)
        return [wire.past_turn(turn) for turn in result["data"]]

    async def _open(self, method: str, params: Json) -> OpenedThread:
        return OpenedThread.model_validate(await self._call(method, params))

    async def _initialize(self, name: str, version: str) -> None:
        capabilities = {
            "experimentalApi": True,
            "optOutNotificationMethods": wire.UNUSED_NOTIFICATIONS,
        }
        params = {"clientInfo": {"name": name, "version": version}, "capabilities": capabilities}
        try:
            self.greeting = await self._call("initialize", params)
        except Gone as error:
            # No sender's text has reached Codex yet, so what it printed is safe to show.
            raise Gone(await self._connection.child.stderr_tail() or str(error)) from None
        self._connection.send({"method": "initialized"})

    def _on_notification(self, method: str, params: Json) -> None:
        try:
            event = self._interpret(method, params)
        except _MALFORMED:
            log.warning("codex.malformed_message", method=method)
            return
        for tap in self._taps:
            tap(method, params)
        if event and (listener := self._listeners.get(params.get("threadId", ""))):
            listener(event)

    def _interpret(self, method: str, params: Json) -> Event | None:
        match method, params:
            case "account/rateLimits/updated", {"rateLimits": limits}:
                self.rate_windows.update(wire.rate_windows(limits).items())
            case "hook/completed", {"run": {"eventName": event, "status": "failed"}}:
                # It blocks nothing, and nobody else hears of it. Its output may quote a message.
                log.warning("hook.failed", hook=event, thread=params.get("threadId"))
            case "model/rerouted", {"fromModel": asked, "toModel": used, "reason": reason}:
                thread = params.get("threadId")
                log.warning("model.rerouted", asked=asked, used=used, reason=reason, thread=thread)
            case "configWarning" | "deprecationNotice", {"summary": str(summary)}:
                if "bubblewrap" not in summary:  # That is for Codex's own sandbox, which is unused.
                    # The details are left out, since they can quote a setting's value.
                    log.warning("codex.warning", kind=method, said=summary)
        return wire.notification(method, params)

    def _on_request(self, method: str, params: Json, responder: Responder) -> None:
        if method in wire.FIXED_ANSWERS:
            responder.result(wire.FIXED_ANSWERS[method])
            return
        try:
            request = wire.request(method, params, responder.result)
        except _MALFORMED:
            request = None
        if request and (listener := self._listeners.get(params.get("threadId", ""))):
            listener(request)
            return
        log.info("codex.request_declined", method=method)
        if request:
            request.decline()
        else:
            responder.unsupported()


@asynccontextmanager
async def launch(
    argv: Sequence[str], *, env: Mapping[str, str], cwd: Path, name: str, version: str
) -> AsyncIterator[AppServer]:
    """Run an app-server for as long as the block does. `name` and `version` are the client's."""
    with ungrouped():
        async with spawn(argv, env, cwd) as child, anyio.create_task_group() as tasks:
            connection = RpcConnection(child)
            server = AppServer(connection)
            tasks.start_soon(child.write)
            tasks.start_soon(child.drain_stderr)
            tasks.start_soon(connection.read, server._on_notification, server._on_request)
            await server._initialize(name, version)
            yield server
            tasks.cancel_scope.cancel()


def _input(thread: str, text: str, images: Sequence[Picture], client_id: str) -> Json:
    return {
        "threadId": thread,
        "clientUserMessageId": client_id,
        "input": [
            {"type": "text", "text": text},
            *({"type": "image", "url": image} for image in images),
        ],
    }
