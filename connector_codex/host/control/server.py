"""The control socket. Only the state folder's owner can open it, and no sandbox has that folder."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from functools import partial
from hmac import compare_digest

import anyio
from aiohttp import web

import mesh
from connector_codex.app_server import Gone
from connector_codex.errors import SetupError
from connector_codex.host.capacity.gate import Gate
from connector_codex.host.cleanup import ConversationPruner
from connector_codex.host.control.console import Console
from connector_codex.host.control.keys import ControlKeys
from connector_codex.host.control.tui_proxy import TuiProxy
from connector_codex.host.request import ScopeId
from connector_codex.host.store.database import Database, JournalError
from connector_codex.host.store.requests import Requests
from connector_codex.host.store.scopes import Threads
from connector_codex.state import StateFolder


@dataclass(frozen=True)
class ControlServer:
    """Serves the operator's commands by HTTP, and `attach` by WebSocket."""

    db: Database
    gate: Gate
    console: Console
    pruner: ConversationPruner
    client: mesh.Client

    @asynccontextmanager
    async def listening(self, folder: StateFolder) -> AsyncIterator[None]:
        server = web.Server(partial(self._handle, ControlKeys.of(folder)), access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        try:
            # We hold the state folder's lock, so any socket there is a dead peer's.
            folder.socket.unlink(missing_ok=True)
            with folder.socket_address() as address:
                await web.UnixSite(runner, address).start()
            folder.socket.chmod(0o600)
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await runner.cleanup()
            folder.socket.unlink(missing_ok=True)

    async def _handle(self, keys: ControlKeys, request: web.BaseRequest) -> web.StreamResponse:
        try:
            if (socket := web.WebSocketResponse(max_msg_size=0)).can_prepare(request):
                proxy = TuiProxy(
                    self.gate.server, self.console, Threads(self.db), Requests(self.db), keys
                )
                await socket.prepare(request)
                await proxy.serve(socket)
                return socket
            shown = request.headers.get("Authorization", "").encode(errors="replace")
            if not compare_digest(shown, keys.authorization.encode()):
                raise SetupError("The peer's identity.json has changed", "Restart the peer.")
            return web.json_response(await self._answer(request.path, await request.json()))
        except (SetupError, Gone, JournalError, OSError) as error:
            return web.Response(status=web.HTTPConflict.status_code, text=str(error))

    async def _answer(self, path: str, body: object) -> object:
        match path, body:
            case "/health", _:
                return {"fault": await self._fault()}
            case "/work", _:
                return {
                    "scopes": [*map(asdict, self.console.scopes.activities())],
                    "spent_today": self.gate.budget.spent_today,
                    "tokens_per_day": self.gate.budget.per_day,
                }
            case "/cancel", {"scope": str(scope)}:
                return {"text": await self.console.cancel(ScopeId.parse(scope))}
            case "/revoke", {"principal": str(principal)}:
                await self.console.end_work_of(principal)
                return {}
            case "/prune", {"before": float(before), "dry_run": bool(dry_run)}:
                return (await self.pruner.prune(before=before, dry_run=dry_run)).model_dump()
        raise SetupError("The running peer is of another release", "Restart it.")

    async def _fault(self) -> str | None:
        """Return why a request that came now would not be served, or None if it would."""
        try:
            await self.client.check_inbox()
        except mesh.MeshError as error:
            return f"its broker is out of service ({error})"
        return self.gate.obstacle.message if self.gate.obstacle else None
