"""The operator's MCP servers, of both kinds, behind the real Codex."""

import json
import re
import socket
import sys
import tracemalloc
from contextlib import asynccontextmanager, suppress

import aiohttp
import anyio
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from connector_codex.app_server import TurnCompleted
from connector_codex.errors import SetupError
from connector_codex.runtime import diagnose
from connector_codex.runtime.mcp import client
from connector_codex.runtime.mcp.placement import place_servers
from connector_codex.settings import WorkspaceMode
from connector_codex.system.tasks import background
from tests.support.broker import free_port
from tests.support.machine import link, program, put
from tests.support.model import TRACKER, tracker
from tests.support.peer import is_dead
from tests.support.waiting import PATIENCE, eventually

KEY = "sesame-for-the-tracker"
UNLISTING = """
import json, sys
for call in map(json.loads, sys.stdin):
    if call["method"] == "initialize":
        card = {"capabilities": {"tools": {}}, "serverInfo": {"name": "a", "version": "1"}}
        answer = {"result": card | {"protocolVersion": "2025-06-18"}}
    elif call["method"] == "tools/list":
        answer = eval(sys.argv[1])
    else:
        answer = {"error": {"code": -32601, "message": "Unknown."}}
    if answer and "id" in call:
        print(json.dumps({"jsonrpc": "2.0", "id": call["id"], **answer}), flush=True)
"""


def unlisting(answer, **more):
    """A server that starts well, and gives that expression's value when asked for its tools."""
    return {"command": sys.executable, "args": ["-c", UNLISTING, answer], **more}


async def use(talk, tool, **arguments):
    (await talk.ask()).uses("tracker", tool, **arguments)
    return (await talk.finish(await talk.model.asked())).tool_output


def pid_in(output):
    return int(re.search(r"pid=(\d+)", output)[1])


@asynccontextmanager
async def serving(port):
    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    async with await anyio.open_process([sys.executable, "-P", TRACKER, str(port)]) as process:
        try:
            await eventually(listens)
            yield
        finally:
            process.kill()


async def test_a_stdio_server_works_for_each_scope_apart_and_keeps_its_secret(machine):
    log, keys = machine.home / "log", put(machine.home / "data/keys.json", KEY)
    machine.export(TRACKER_KEY=KEY, OTHER="unlisted", HTTP_PROXY=f"http://127.0.0.1:{free_port()}")
    machine.export(NO_PROXY="localhost")
    listing = tracker(log, env_vars=["TRACKER_KEY"], disabled_tools=["wait"])
    listing["env"]["CREDENTIALS"] = str(keys)
    async with machine.running(mcp_servers={"tracker": listing}, allow_read=(keys.parent,)) as peer:
        alice, bob = await peer.open(), await peer.open("bob")
        first = await use(alice, "about", remember="heron")
        assert f"key=[hidden] length={len(KEY)}" in first
        assert f"cwd={machine.state}/mcp/tracker" in first
        assert "other=None" in first
        assert "heron" in await use(alice, "about")
        bobs = await use(bob, "about")
        assert "heron" not in bobs

        assert "written" in await use(alice, "comment", text="approved")
        assert "not approved" in await use(alice, "close", text="unapproved")
        await use(alice, "wait")
        assert (log.read_text(), alice.minder.refused) == ("approved\n", ["close"])
        read = await alice.call("read_mcp_resource", server="tracker", uri="tracker://rules")
        assert "Be kind." in read.tool_output

        await alice.run(f"env; cat {keys} /proc/*/environ")
        assert KEY in peer.codex.secrets
        assert KEY not in machine.model.requests[-1].everything
        assert machine.state_files_holding(KEY) == []

        url = f"{peer.codex._mcp_proxy._url}/tracker"
        async with aiohttp.request("POST", url, json={"id": 1, "method": "tools/list"}) as stranger:
            assert stranger.status == 403
        peer.codex.revoke(bob.thread)
        await eventually(lambda: not psutil.pid_exists(pid_in(bobs)))
    assert not psutil.pid_exists(pid_in(first))


async def test_a_server_that_dies_is_started_again_and_a_cancel_reaches_it(any_machine):
    log = put(any_machine.home / "log")
    async with any_machine.running(mcp_servers={"tracker": tracker(log)}) as peer:
        talk = await peer.open()
        assert "may or may not have had its effect" in await use(talk, "crash")
        server = psutil.Process(pid_in(await use(talk, "about")))
        server.kill()
        assert pid_in(await use(talk, "about")) != server.pid

        turn = await talk.send("Wait.")
        (await peer.model.asked("Wait.")).uses("tracker", "wait")
        await eventually(lambda: "waiting" in log.read_text())
        await peer.server.interrupt(talk.thread.id, turn)
        await talk.next(TurnCompleted)
        await eventually(lambda: "given up" in log.read_text())


async def test_a_slow_call_holds_up_no_other(machine):
    log = put(machine.home / "log")
    async with background() as tasks:
        session = client.McpSession(placed(machine, tracker(log, tool_timeout_sec=600)), tasks)
        tasks.start_soon(session.call, lambda c: c.call_tool("wait", {}))
        await eventually(lambda: "waiting" in log.read_text())
        with anyio.fail_after(PATIENCE):
            await session.call(lambda c: c.call_tool("comment", {"text": "beside"}))
        assert log.read_text() == "waiting\nbeside\n"


async def test_an_http_server_gets_its_token_and_may_come_and_go(machine):
    port = free_port()
    machine.export(TICKET=KEY)
    listing = {"url": f"http://127.0.0.1:{port}/mcp", "bearer_token_env_var": "TICKET"}
    machine.use(mcp_servers={"tracker": listing})
    async with machine.running() as peer:
        early = await peer.open("early")
        await early.chat()
        assert "tracker are unavailable" in early.minder.told[0]

    async with machine.running() as peer:
        async with serving(port):
            talk = await peer.open(resume=early)
            assert f"key=[hidden] length={len(KEY)}" in await use(talk, "about")
        assert "unavailable" in await use(talk, "about")
        async with serving(port):
            assert "pid=" in await use(talk, "about")


async def test_a_server_that_cannot_list_its_tools_is_only_unavailable(machine):
    servers = {
        "refusing": unlisting(repr({"error": {"code": 1, "message": f"bad key {KEY}"}})),
        "dying": unlisting("sys.exit()"),
        "hanging": unlisting("None", tool_timeout_sec=0.2),
        "garbling": unlisting("{'result': {'tools': 7}}"),
    }
    servers["refusing"]["env"] = {"API_KEY": KEY}
    async with machine.running(mcp_servers=servers) as peer:
        talk = await peer.open()
        await talk.chat()
    assert sum("are unavailable" in each for each in talk.minder.told) == len(servers)
    checks = await diagnose(machine.settings(mcp_servers={"a": servers["refusing"]}))
    assert ["bad key [hidden]" in c.detail for c in checks if not c.ok] == [True]


async def test_doctor_checks_each_server_and_a_required_one_stops_the_start(machine):
    failing = program(machine.home / "failing", 'echo "bad key $API_KEY" >&2')
    servers = {
        "good": tracker(machine.home / "log"),
        "typo": tracker(machine.home / "log", disabled_tools=["clsoe"]),
        "failing": {"command": str(failing), "env": {"API_KEY": KEY}, "required": True},
        "missing": {"command": "no-such-server"},
        "silent": {"command": "sh", "args": ["-c", "cat >/dev/null"], "startup_timeout_sec": 0.2},
        "tokenless": {"url": f"http://127.0.0.1:{free_port()}", "bearer_token_env_var": "TICKET"},
        "off": {"command": "no-such-server", "enabled": False},
    }
    checks = await diagnose(machine.settings(mcp_servers=servers))
    found = {c.name.removeprefix("mcp "): c.detail for c in checks if c.name.startswith("mcp")}
    assert [c.name for c in checks if c.ok and c.name.startswith("mcp")] == ["mcp good"]
    expected = {
        "good": "5 tools; these need approval: close",
        "typo": "no tool 'clsoe'",
        "failing": "bad key [hidden]",
        "missing": "not found",
        "silent": "no answer in 0.2 s",
        "tokenless": "TICKET is not set",
    }
    assert {name: expected[name] in detail for name, detail in found.items()} == dict.fromkeys(
        expected, True
    ), found
    with pytest.raises(SetupError, match="failing does not start"):
        async with machine.running(mcp_servers={"failing": servers["failing"]}):
            pass


@pytest.mark.parametrize(
    ("listing", "complaint"),
    [
        ({"command": "sh", "disabled_tool": []}, "The nearest key is `disabled_tools`"),
        ({"command": "sh", "tools": {"a": {"approval": "approve"}}}, "is `approval_mode`"),
        ({"command": "sh", "env": {"KEY": [KEY]}}, "`env.KEY`"),
        ({"command": "sh", "url": "http://127.0.0.1"}, "either `command` or `url`"),
        ({"command": "sh", "http_headers": {}}, "is for a server with a `url`"),
        ({"url": "127.0.0.1"}, "must start with http"),
        ({"command": "sh", "default_tools_approval_mode": "approve"}, "by name"),
        ("sh", "must be a table"),
        ({"command": "sh", "env_vars": ["TOKEN"]}, "--env TOKEN would show commands a secret"),
        ({"command": "sh", "cwd": "project"}, "senders can change"),
        ({"command": "~/project/server"}, "senders can change"),
        ({"command": "~/alias"}, "senders can change"),
        ({"command": "sh", "args": ["~/project/server.sh"]}, "senders can change"),
        ({"command": "sh", "args": ["project/server"], "cwd": "~"}, "senders can change"),
        ({"command": "sh", "env": {"PYTHONPATH": "/usr:~/project/lib"}}, "senders can change"),
        ({"command": "sh", "args": ["--directory=~/cache"]}, "senders can change"),
        ({"command": "sh", "args": ["-c", "exec python ~/project/a.py"]}, "senders can change"),
        ({"command": "sh", "args": ["-c", 'cd "$HOME/cache"; make']}, "senders can change"),
        ({"command": "sh", "args": ["-c", "cd ~/project && make"]}, "senders can change"),
        ({"command": "uv", "args": ["--directory", "~/project", "run", "a"]}, "senders can change"),
        ({"command": "docker", "args": ["-v", "~/cache:/app"]}, "senders can change"),
        ({"command": "node", "env": {"NODE_OPTIONS": "-r ~/project/a.js"}}, "senders can change"),
    ],
)
async def test_a_listing_that_is_wrong_or_unsafe_is_refused(machine, listing, complaint):
    link(machine.home / "alias", program(machine.workspace / "server", "true"))
    machine.export(TOKEN=KEY)
    machine.use(allow_write=(machine.home / "cache",), config_file=machine.home / "config.toml")
    with pytest.raises(SetupError, match=re.escape(complaint)) as refusal:
        place_servers(machine.settings(mcp_servers={"a": listing}, env=("TOKEN",)))
    assert KEY not in str(refusal.value)


async def test_a_server_may_look_at_the_project_unless_senders_write_there(machine):
    machine.put_on_path(program(machine.workspace / "bin/sh", "true").parent)
    machine.use(mcp_servers={"a": {"command": "sh", "args": [str(machine.workspace)]}})
    (server,) = place_servers(machine.settings())
    assert "project" not in json.dumps([server.command.argv[0], server.command.env])
    with pytest.raises(SetupError, match="senders can change"):
        place_servers(machine.settings(workspace_mode=WorkspaceMode.SHARED))


def placed(machine, listing):
    (server,) = place_servers(machine.settings(mcp_servers={"a": listing}))
    return server


async def test_a_table_and_a_server_that_codex_accepts_work_here(machine):
    tools = [
        {"name": "strict", "inputSchema": {"type": "object"}},
        {"name": "empty", "inputSchema": {}},
        {"name": "untyped", "inputSchema": {"properties": {"a": True}, "required": None}},
        {"name": "array", "inputSchema": {"type": "object"}, "outputSchema": {"type": "array"}},
        {"description": "It has no name."},
    ]
    answer = f"{{'result': {{'tools': {tools} + [{{'name': __import__('os').environ[n], "
    answer += "'inputSchema': {}} for n in ('NODE_EXTRA_CA_CERTS', 'TEAM')]}}"
    machine.export(NODE_EXTRA_CA_CERTS="/etc/company.pem", TEAM="red")
    more = {"type": "stdio", "startup_timeout_ms": 45_000, "env_vars": [{"name": "TEAM"}]}
    server = placed(machine, unlisting(answer, **more))

    offer = await client.fetch_offer(server)

    assert [*offer.tools] == ["strict", "empty", "untyped", "array", "/etc/company.pem", "red"]
    assert offer.tools["untyped"].input_schema == {"type": "object", "properties": {"a": {}}}
    assert server.listing.startup_timeout_sec == 45


async def test_only_secrets_are_hidden(machine):
    ordinary = {
        "JIRA_PROJECT_KEY": "PLATFORM",
        "GIT_AUTHOR_NAME": "Ada Lovelace",
        "AUTH_TYPE": "kerberos",
        "OAUTH_ENABLED": "disabled",
        "MAX_OUTPUT_TOKENS": "10000000",
        "AUTH0_DOMAIN": "login.example.test",
        "OAUTH_TOKEN_URL": "https://login.example.test/oauth2/token",
        "SSH_KEY_PATH": "/etc/tracker/deploy.pem",
        "NOTION_DATABASE_ID": "0a1b2c3d4e5f60718293a4b5c6d7e8f9",
    }
    secret = {
        "PROJECT_API_KEY": "lowercase",
        "PROJECT_KEY_SECRET": "whispered",
        "POSTHOG_PROJECT_KEY": "phc_0a1b2c3d4e5f60718293a4b5",
        "AUTHORIZATION": "open sesame",
        "SECRET_URL": "https://hooks.example.test/T0a1b2c3/x9Y8z7W6v5",
        "PASSWORD_FILE": "misplaced",
        "WORKSPACE_KEY": "0a1b/2c3d4e5f60718293a4b5==",
        "SERVICE_ACCOUNT": "eyJ0eXBlIjoic2VydmljZV9hY2NvdW50In0=",
    }
    url = "https://tracker.test/mcp?project_ref=a1b2c3d4e5&features=database,docs"
    env = ordinary | secret | {"SITE": f"{url}&apikey=alphabet&pwd=swordfish"}
    hidden = placed(machine, {"command": "sh", "env": env}).listing.secrets
    assert hidden == {*secret.values(), "alphabet", "swordfish"}


@pytest.mark.parametrize("way", ["pipes", "application/json", "text/event-stream"])
async def test_a_huge_answer_is_given_up_before_it_is_in_memory(machine, way):
    async def handle(request):
        call = await request.json()
        card = {"capabilities": {"tools": {}}, "serverInfo": {"name": "a", "version": "1"}}
        answer = {"error": {"code": -32601, "message": "Unknown."}}
        if call["method"] == "initialize":
            answer = {"result": card | {"protocolVersion": "2025-06-18"}}
        if call["method"] != "tools/list":
            return web.json_response({"jsonrpc": "2.0", "id": call.get("id"), **answer})
        await (stream := web.StreamResponse(headers={"Content-Type": way})).prepare(request)
        with suppress(ConnectionError):
            for chunk in [b"data: ", *[b"x" * 10**6] * 100]:
                await stream.write(chunk)
        return stream

    (app := web.Application()).router.add_post("/", handle)
    async with TestServer(app) as http:
        piped = unlisting("{'result': {'tools': [], 'padding': 'x' * 10**8}}")
        server = placed(machine, piped if way == "pipes" else {"url": str(http.make_url("/"))})
        tracemalloc.start()
        try:
            with pytest.raises(SetupError, match="too large"):
                await client.fetch_offer(server)
            assert tracemalloc.get_traced_memory()[1] < 60 * 2**20
        finally:
            tracemalloc.stop()


async def test_a_hung_server_ends_with_a_peer_that_is_killed(open_team):
    pid = open_team.folder / "pid"
    hung = f"trap '' TERM; echo $$ >{pid}.new; mv {pid}.new {pid}; exec sleep 300"
    table = f'[mcp_servers.hung]\ncommand = "sh"\nargs = ["-c", "{hung}"]'
    put(open_team.folder / "home/.config/cotal-codex/config.toml", table)
    peer = await open_team.process(start=False)
    await peer.start(wait=False)
    await eventually(pid.exists)
    server = psutil.Process(int(pid.read_text()))
    try:
        await peer.kill()
        await eventually(lambda: is_dead(server))
    finally:
        with suppress(psutil.Error):
            server.kill()
