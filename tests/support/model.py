"""A scripted model behind the real Codex, and the choice of that Codex.

The model works as Codex's default one does, by calling its tools from JavaScript. Of the models
that Codex lists, only `PLAIN_TOOLS` calls them directly. `any_model` runs a test in both ways.

Set `CODEX_BIN` to run the tests on another Codex than the one from the `[codex]` extra.
"""

import json
import os
import re
import sys
from contextlib import AsyncExitStack
from itertools import takewhile
from pathlib import Path

import anyio
import codex_cli_bin
import pytest
import tomli_w
from aiohttp import web

from connector_codex.stand_in import responses
from connector_codex.stand_in.responses import text_of
from tests.support.waiting import PATIENCE

CODEX_BIN = Path(os.environ.get("CODEX_BIN") or codex_cli_bin.bundled_codex_path()).absolute()
PLAIN_TOOLS = "gpt-5.5"
CODE_MODE = "gpt-6.2-sol"
TRACKER = Path(__file__).with_name("tracker.py")

_SCRIPT_HEADER = re.compile(r"\AScript completed\nWall time .*\nOutput:\n+")
_SHOW_RESULT = {
    "exec_command": """const state = result.session_id === undefined
        ? `exited with code ${result.exit_code}` : `running with session ID ${result.session_id}`;
        text(`Process ${state}\\nOutput:\\n${result.output}`)""",
    "view_image": "image(result)",
}
"""JavaScript that shows a tool's result as Codex does to a model that calls the tool directly."""


def pytest_configure():
    # Whatever a test starts then finds this Codex, as a user's peer would find theirs.
    os.environ["PATH"] = f"{CODEX_BIN.parent}{os.pathsep}{os.environ['PATH']}"


def tracker(log, **more):
    """The listing of an MCP server that writes to `log`. Of its tools, `comment` is approved."""
    listing = {"command": sys.executable, "args": ["-P", str(TRACKER)]}
    approved = {"comment": {"approval_mode": "approve"}}
    return listing | {"env": {"TRACKER_LOG": str(log)}, "tools": approved} | more


class ModelRequest:
    """One request from Codex. It stays open until the test answers it."""

    def __init__(self, body, http):
        self.yield_time_ms = PATIENCE * 2000
        self.body = body
        self.headers = http.headers
        self._http = http
        self.thread = body["prompt_cache_key"]
        self.model = body["model"]
        self.response = None
        self._answered = anyio.Event()
        self._dropped = anyio.Event()

    @property
    def prompt(self):
        """User text since the model last spoke."""
        texts = (text_of(item) for item in self._news if item.get("role") == "user")
        return "\n".join(text for text in texts if not text.startswith("<environment_context>"))

    @property
    def tool_output(self):
        """What the model's latest tool calls returned."""
        outputs = (text_of(item) for item in self._news if "output" in item)
        return "\n".join(_SCRIPT_HEADER.sub("", output) for output in outputs)

    @property
    def instructions(self):
        """What the developer has told the model, without Codex's built-in instructions."""
        texts = [text_of(item) for item in self.body["input"] if item.get("role") == "developer"]
        texts = [*filter(None, texts)]
        return "\n".join(texts if "instructions" in self.body else texts[1:])

    @property
    def tools(self):
        added = (item for item in self.body["input"] if item.get("type") == "additional_tools")
        return self.body.get("tools") or [tool for item in added for tool in item["tools"]]

    @property
    def wants_a_summary(self):
        metadata = json.loads(self.body["client_metadata"]["x-codex-turn-metadata"])
        return metadata["request_kind"] == "compaction"

    @property
    def everything(self):
        return json.dumps(self.body, ensure_ascii=False)

    @property
    def code_mode(self):
        return not self.body.get("tools")

    def says(self, text, phase="final_answer"):
        self.sends(responses.message(text, phase))

    def runs(self, cmd, **options):
        """Run a shell command. Codex asks again when it ends, or after `yield_time_ms`."""
        self.calls("exec_command", **{"cmd": cmd, "yield_time_ms": PATIENCE * 1000, **options})

    def calls(self, tool, /, **arguments):
        if self.code_mode:
            self._calls_from_a_script(tool, arguments)
        else:
            self.sends(responses.function_call(tool, arguments))

    def uses(self, server, tool, /, **arguments):
        """Call a tool of an MCP server."""
        if self.code_mode:
            self._calls_from_a_script(f"mcp__{server}__{tool}", arguments)
        else:
            self.sends(responses.function_call(tool, arguments) | {"namespace": f"mcp__{server}"})

    def patches(self, patch):
        if self.code_mode:
            self._calls_from_a_script("apply_patch", patch)
        else:
            self.sends(_custom_call("apply_patch", patch))

    def evaluates(self, source, yield_time_ms=None):
        """Run JavaScript. Codex asks again when it ends, or after `yield_time_ms`."""
        yield_time_ms = self.yield_time_ms if yield_time_ms is None else yield_time_ms
        pragma = f'// @exec: {{"yield_time_ms": {yield_time_ms}}}'
        self.sends(_custom_call("exec", f"{pragma}\n{source}"))

    def sends(self, *items, tokens=110):
        usage = {"input_tokens": tokens - 10, "output_tokens": 10, "total_tokens": tokens}
        self._answer(responses.response(*items, usage=usage))

    def breaks_off(self, code):
        event = {"type": "response.failed", "response": {"error": {"code": code, "message": code}}}
        body = f"data: {json.dumps(event)}\n\n"
        self._answer(web.Response(text=body, content_type="text/event-stream"))

    def fails(self, status, code=None):
        error = {"message": f"scripted failure {code or status}", "type": code, "code": code}
        self._answer(web.json_response({"error": error}, status=status))

    async def stalls(self):
        """Begin a response and never finish it. Only then does a steer make Codex drop it."""
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(self._http)
        await stream.write(b'data: {"type":"response.created","response":{}}\n\n')

    async def dropped(self):
        """Wait until Codex gives the request up, as it does on an interrupt."""
        with anyio.fail_after(PATIENCE):
            await self._dropped.wait()

    @property
    def _news(self):
        def is_input(item):
            return item.get("role") != "assistant" and not item.get("type", "").endswith("_call")

        return list(takewhile(is_input, reversed(self.body["input"])))[::-1]

    def _calls_from_a_script(self, tool, argument):
        show = _SHOW_RESULT.get(tool, "text(result)")
        self.evaluates(f"const result = await tools.{tool}({json.dumps(argument)});\n{show};")

    def _answer(self, response):
        assert self.response is None, "this request has been answered already"
        self.response = response
        self._answered.set()


def _custom_call(name, text):
    return {"type": "custom_tool_call", "call_id": responses.new_id(), "name": name, "input": text}


class ScriptedModel:
    """Holds each request for `asked`, unless `script`, an async function of it, answers it."""

    def __init__(self, name=CODE_MODE, script=None):
        self.name = name
        self.script = script
        self.requests = []
        self._held = []
        self._arrived = anyio.Event()
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        self.url = await self._stack.enter_async_context(responses.serve(self._handle))
        return self

    async def __aexit__(self, *_):
        with anyio.CancelScope(shield=True):
            await self._stack.aclose()

    def profile(self, folder):
        """Write an operator's Codex home, inside `folder`, whose provider is this model."""
        provider = {
            "name": "scripted",
            "base_url": self.url,
            "wire_api": "responses",
            "request_max_retries": 0,
            "stream_max_retries": 0,
        }
        config = {
            "model": self.name,
            "model_provider": "scripted",
            "model_providers": {"scripted": provider},
        }
        home = folder / "codex-profile"
        home.mkdir(parents=True, exist_ok=True)
        (home / "config.toml").write_text(tomli_w.dumps(config))
        return home

    async def asked(self, text=""):
        """The oldest open request with `text` in its newest user input or tool output."""
        with anyio.move_on_after(PATIENCE):
            while True:
                for request in self._held:
                    if text in request.prompt or text in request.tool_output:
                        self._held.remove(request)
                        return request
                await self._arrived.wait()
        held = [(request.prompt[-500:], request.tool_output[-500:]) for request in self._held]
        raise AssertionError(f"the model was not asked {text!r}; it holds {held}")

    async def _handle(self, http):
        return await self.respond(ModelRequest(await http.json(), http))

    async def respond(self, request):
        self.requests.append(request)
        try:
            if self.script:
                await self.script(request)
            if request.response is None:
                self._hold(request)
                await request._answered.wait()
            return request.response
        except anyio.get_cancelled_exc_class():
            request._dropped.set()
            if request in self._held:
                self._held.remove(request)
            raise

    def _hold(self, request):
        self._held.append(request)
        self._arrived.set()
        self._arrived = anyio.Event()


@pytest.fixture
async def model():
    async with ScriptedModel() as scripted:
        yield scripted


@pytest.fixture(params=[PLAIN_TOOLS, CODE_MODE], ids=["plain-tools", "code-mode"])
async def any_model(request):
    async with ScriptedModel(request.param) as scripted:
        yield scripted
