"""A stand-in for OpenAI's side, so that Codex's built-in provider can be run on loopback.

It serves the model over a WebSocket, and ChatGPT's account look-up and managed settings over HTTPS.
Codex also has addresses that no setting changes, so it may only be used where nothing but loopback
can be reached: see `tests.runtime.sandbox.apart`.
"""

import base64
import json
import socket
import ssl
import subprocess
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import anyio
import tomli_w
from aiohttp import web

from connector_codex.stand_in import responses
from tests.support.model import ModelRequest, ScriptedModel

KEY = "sk-made-up"
ACCOUNT = "made-up-account"


class OpenAI(ScriptedModel):
    """`plan` is a ChatGPT plan to be logged in with, or None for an API key."""

    def __init__(self, plan):
        super().__init__(name=None)
        self.plan = plan
        self.look_up_status = self.bundle_status = 200
        self.look_ups = 0
        self.settings = self.requirements = ""
        """What a Business login's organisation manages, as TOML."""

    def profile(self, folder):
        """Write an operator's Codex home that names no model and no provider."""
        home = folder / "codex-profile"
        home.mkdir(parents=True, exist_ok=True)
        config = {
            "openai_base_url": f"{self.url}/backend-api/codex",
            "chatgpt_base_url": f"{self.url}/backend-api",
            "features": {"enable_request_compression": False},  # We could not read zstd.
        }
        (home / "config.toml").write_text(tomli_w.dumps(config))
        (home / "auth.json").write_text(json.dumps(self._login()))
        return home

    @property
    def token(self):
        """What each request to the model must bear."""
        if not self.plan:
            return KEY
        account = {"chatgpt_plan_type": self.plan, "chatgpt_account_id": ACCOUNT}
        claims = {"exp": 2**32, "https://api.openai.com/auth": account | {"chatgpt_user_id": "u"}}
        parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims, "unsigned"))
        return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)

    def _login(self):
        if not self.plan:
            return {"auth_mode": "apikey", "OPENAI_API_KEY": KEY}
        tokens = dict.fromkeys(("id_token", "access_token"), self.token)
        return {
            "auth_mode": "chatgpt",
            "last_refresh": datetime.now(UTC).isoformat(),
            "tokens": tokens | {"refresh_token": "made-up", "account_id": ACCOUNT},
        }

    async def look_up(self, _):
        self.look_ups += 1
        account = {
            "id": ACCOUNT,
            "workspace_backend_origin": self.url,
            "account_routing_override": "NO_CONSTRAINT",
        }
        return web.json_response({"accounts": [account]}, status=self.look_up_status)

    async def bundle(self, _):
        def managed(text):
            return {"enterprise_managed": [{"id": "1", "name": "Acme", "contents": text}]}

        bundle = {
            "config_toml": managed(self.settings),
            "requirements_toml": managed(self.requirements),
        }
        return web.json_response(bundle, status=self.bundle_status)

    async def converse(self, http):
        """Serve one WebSocket. A frame's input goes on from the response that it names."""
        line = web.WebSocketResponse(max_msg_size=responses.MAX_REQUEST_BYTES)
        await line.prepare(http)
        histories = {None: []}
        async with anyio.create_task_group() as tasks:
            async for frame in line:
                body = frame.json()
                if body["type"] == "response.create":
                    body["input"] = histories[body.get("previous_response_id")] + body["input"]
                    tasks.start_soon(self._reply, line, ModelRequest(body, http), histories)
            tasks.cancel_scope.cancel()
        return line

    async def _reply(self, line, request, histories):
        only_warms_up = request.body.get("generate") is False
        response = responses.response() if only_warms_up else await self.respond(request)
        if response.status != 200:
            error = {"type": "error", "status": response.status, "headers": dict(response.headers)}
            await line.send_json(error | json.loads(response.text))
            return
        events = [json.loads(text[len("data:") :]) for text in response.text.split("\n\n")[:-1]]
        items = [event["item"] for event in events if "item" in event]
        histories[events[-1]["response"].get("id", "")] = request.body["input"] + items
        for event in events:
            await line.send_json(event)


@asynccontextmanager
async def openai(folder, monkeypatch, plan=None):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    model = OpenAI(plan)
    app = web.Application()
    app.router.add_get("/backend-api/codex/responses", model.converse)
    app.router.add_post("/backend-api/codex/responses", model._handle)  # Codex's fallback.
    app.router.add_get("/backend-api/wham/accounts/check", model.look_up)
    app.router.add_get("/backend-api/wham/config/bundle", model.bundle)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=_certified(folder)).start()
        model.url = f"https://127.0.0.1:{runner.addresses[0][1]}"
        monkeypatch.setenv("CODEX_CA_CERTIFICATE", str(folder / "authority.pem"))
        yield model
    finally:
        await runner.cleanup()


def _certified(folder):
    """Make an authority in `folder`, and a server's context with a certificate from it."""
    new = "openssl req -x509 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for options in (
        "-subj /CN=authority -keyout authority.key -out authority.pem",
        "-subj /CN=server -keyout server.key -out server.pem -CA authority.pem -CAkey authority.key"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{new} {options}".split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return context
