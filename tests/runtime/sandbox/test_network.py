"""What --allow-host opens and what it keeps shut, against mocks in a network of the test's own."""

import json
import resource
import shutil
import ssl
import tarfile
import zipfile
from base64 import b64encode
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import psutil
from aiohttp import web

from connector_codex.runtime.sandbox import proxy
from connector_codex.system.tasks import background
from tests.runtime.sandbox.apart import LAN, OUTSIDE, OWN, apart
from tests.runtime.sandbox.watching import works
from tests.support.machine import git, put, repository
from tests.support.waiting import eventually

TOOLS = {name: shutil.which(name) for name in ("node", "npm", "openssl")}

ASK = f"""
import socket, sys
for request in sys.argv[1:]:
    with socket.create_connection(("127.0.0.1", {proxy.PORT})) as line:
        line.sendall(request.encode() + b" HTTP/1.1\\r\\n\\r\\n")
        print(request[:60], "=>", line.makefile().readline().strip())
"""

JAVA = """
class Fetch {
    public static void main(String[] urls) throws Exception {
        new java.net.URL(urls[0]).openStream().transferTo(System.out);
    }
}
"""

HOARD = f"""
import os, socket, time
lines = [socket.create_connection(("127.0.0.1", {proxy.PORT})) for _ in range(200)]
for line in lines:
    line.sendall(b"CONNECT files.test:443 HTTP/1.1\\r\\n\\r\\n")
if os.fork() == 0:
    os.setsid(), os.closerange(0, 3), time.sleep(600)
"""


@asynccontextmanager
async def outside_world(machine):
    """Serve a folder on every address of the namespace, with TLS and without."""
    assert all(TOOLS.values()), TOOLS
    site, key, certificate = (machine.folder / name for name in ("site", "key.pem", "ca.pem"))
    put(site / "hello", "greetings-from-outside")
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=files.test"
    names = "subjectAltName=DNS:files.test"
    argv = [TOOLS["openssl"], *make.split(), "-addext", names, "-keyout", key, "-out", certificate]
    await anyio.run_process(argv)
    trusting = ("SSL_CERT_FILE", "PIP_CERT", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO")
    machine.export(**dict.fromkeys(trusting, certificate))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    async def handle(request):
        path = site / request.path.strip("/")
        return web.FileResponse(path / "index.html" if path.is_dir() else path)

    runner = web.ServerRunner(web.Server(handle), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "0.0.0.0", 443, ssl_context=tls).start()
        for port in (80, 8443):
            await web.TCPSite(runner, "0.0.0.0", port).start()
        yield site
    finally:
        await runner.cleanup()


def publish_for_pip(site):
    name = "snake-1.0-py3-none-any.whl"
    put(site / "simple/snake/index.html", f'<a href="/{name}">{name}</a>')
    with zipfile.ZipFile(site / name, "w") as wheel:
        wheel.writestr("snake.py", "print('from-pip')")
        about = {
            "METADATA": "Metadata-Version: 2.1\nName: snake\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        for file, text in about.items():
            wheel.writestr(f"snake-1.0.dist-info/{file}", text)


def publish_for_npm(site):
    about = {"name": "pad", "version": "1.0.0"}
    put(site / "package/package.json", json.dumps(about))
    put(site / "package/index.js", "console.log('from-npm')")
    with tarfile.open(site / "pad.tgz", "w:gz") as archive:
        archive.add(site / "package", "package")
    version = about | {"dist": {"tarball": "https://files.test/pad.tgz"}}
    listing = {"name": "pad", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    put(site / "npm/pad", json.dumps(listing))


async def answers(talk, *requests):
    """The proxy's status line for each request."""
    output = await talk.run(f"python3 ask.py {' '.join(map(repr, requests))}")
    found = [line.partition("=> HTTP/1.1 ")[2] for line in output.splitlines() if "=>" in line]
    assert len(found) == len(requests), output
    return found


@apart
async def test_pip_npm_and_git_install_from_a_listed_host(machine):
    async with outside_world(machine) as site:
        publish_for_pip(site)
        publish_for_npm(site)
        git(repository(site / "library", {"README": "from-git\n"}), "update-server-info")
        machine.put_on_path(Path(TOOLS["node"]).parent, Path(TOOLS["npm"]).parent)
        put(machine.workspace / "package.json", "{}")
        pip = "python3 -m pip install -q --disable-pip-version-check --retries 0 --target lib"
        npm = "npm install --globalconfig none --no-audit --no-update-notifier --fetch-retries 0"
        output = await machine.run(
            f"{pip} --index-url https://files.test/simple snake && python3 lib/snake.py",
            f"{npm} --registry https://files.test/npm/ pad && node -e 'require(\"pad\")'",
            "git clone -q https://files.test/library/.git && cat library/README",
            allow_hosts=("files.test",),
        )
    for proof in ("from-pip", "from-npm", "from-git"):
        assert proof in output, output


@apart
async def test_only_a_listed_name_and_port_with_an_outside_address_gets_through(machine):
    put(machine.workspace / "ask.py", ASK)
    listed = ("files.test", "*.wild.test", "*.inward.test")
    async with outside_world(machine), machine.running(allow_hosts=listed) as peer:
        talk = await peer.open()

        async def connect(*hosts):
            return await answers(talk, *(f"CONNECT {host}:443" for host in hosts))

        opened = await connect("files.test", "FILES.test.", "deep.down.wild.test")
        assert set(opened) == {"200 Connected"}

        unlisted = ["unlisted.test", "wild.test", "notwild.test", OUTSIDE]
        assert await connect(*unlisted) == [
            f"403 {host} is not allowed. The operator can add --allow-host {host}"
            for host in unlisted
        ]
        assert talk.minder.refused == unlisted

        for near in ("loopback", "own"):
            assert "never opens" in (await connect(f"{near}.inward.test"))[0]
        for near in ("lan", "neighbour", "translated"):
            (answer,) = await connect(f"{near}.inward.test")
            assert answer.startswith(f"403 {near}.inward.test is on the operator's own network")
        assert await connect("absent.wild.test") == ["502 absent.wild.test has no address"]

        others = await answers(talk, "CONNECT files.test:8443", "GET http://files.test/hello")
        assert [answer.split()[-1] for answer in others] == ["files.test:8443", "files.test:80"]

        for address in (OUTSIDE, LAN, "127.0.0.1"):
            dial = f"socket.create_connection(('{address}', 443))"
            assert "Errno" in await talk.run(f'python3 -c "import socket; {dial}"')

        async def approve(host):
            return True

        await talk.workspace.stop()
        talk.minder.may_reach = approve
        approved, inward = await connect("unlisted.test", LAN)
        assert approved == "200 Connected"
        assert "own network" in inward


@apart
async def test_ports_private_addresses_java_and_the_operators_own_proxy(machine):
    put(machine.workspace / "Fetch.java", JAVA)
    heads = []

    async def operators_proxy(client):
        async def copy(source, sink):
            with suppress(anyio.BrokenResourceError, OSError):
                async for chunk in source:
                    await sink.send(chunk)
                await sink.send_eof()

        async with client:
            heads.append(head := (await client.receive()).decode())
            if "denied" in head:
                await client.send(b"HTTP/1.1 407 Who is that\r\n\r\n")
                return
            await client.send(b"HTTP/1.1 200 OK\r\n\r\n")
            port = int(head.split()[1].rpartition(":")[2])
            async with await anyio.connect_tcp(OUTSIDE, port) as server, background() as tasks:
                tasks.start_soon(copy, client, server)
                await copy(server, client)

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1", local_port=3128)
    url = "http://me:pass%40word@127.0.0.1:3128"
    machine.export(HTTPS_PROXY=url, http_proxy=url, NO_PROXY="127.0.0.1,10.0.0.0/8,.inward.test")
    listed = ("files.test", "*.wild.test:80", f"{LAN}:8443", "*.inward.test:8443", f"{OWN}:8443")
    async with (
        listener,
        background() as tasks,
        outside_world(machine),
        machine.running(allow_hosts=listed) as peer,
    ):
        tasks.start_soon(listener.serve, operators_proxy)
        talk = await peer.open()
        for command in (f"curl -sS http://{LAN}:8443/hello", "curl lan.inward.test:8443/hello"):
            assert "greetings" in await talk.run(command)
        assert "never opens" in await talk.run(f"curl -sS http://{OWN}:8443/hello")
        assert "own network" in await talk.run(f"curl -sS http://{LAN}/hello")
        assert heads == []

        assert "greetings" in await talk.run("curl -sS https://files.test/hello")
        assert "greetings" in await talk.run("java Fetch.java http://no-dns.wild.test/hello")
        assert [head.split()[1] for head in heads] == ["files.test:443", "no-dns.wild.test:80"]
        assert f"Basic {b64encode(b'me:pass@word').decode()}" in heads[0]
        output = await talk.run("curl -sS http://denied.wild.test/; env")
        assert "The operator's proxy answered 407 for denied.wild.test:80" in output
        assert "pass%40word" not in output
        assert "OFFLINE" not in output


async def test_with_no_host_allowed_tools_do_not_try_the_network(machine):
    machine.put_on_path(Path(TOOLS["node"]).parent, Path(TOOLS["npm"]).parent)
    async with machine.running() as peer:
        talk = await peer.open()
        output = await talk.run("npm install --registry https://files.test/ pad")
        assert ("ENOTCACHED" in output, talk.minder.refused) == (True, []), output


@apart
async def test_scopes_that_hoard_connections_leave_the_peer_descriptors_to_work_with(machine):
    put(machine.workspace / "hoard.py", HOARD)
    put(machine.workspace / "ask.py", ASK)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (720, hard))

    def tunnels():
        lines = psutil.Process().net_connections()
        return sum(line.raddr == (OUTSIDE, 443) for line in lines)

    async with outside_world(machine), machine.running(allow_hosts=("files.test",)) as peer:
        alice, bob, carol, dave = [await peer.open(name) for name in "abcd"]
        await alice.run("python3 hoard.py")
        await eventually(lambda: tunnels() >= proxy.MAX_CONNECTIONS)
        assert await answers(bob, "CONNECT files.test:443") == ["200 Connected"]
        for talk in (bob, carol):
            await talk.run("python3 hoard.py")
        await eventually(lambda: tunnels() >= 720 // 4)
        assert await works(dave)
        assert tunnels() == 720 // 4
        for talk in (alice, bob, carol):
            await talk.workspace.stop()
        assert await answers(dave, "CONNECT files.test:443") == ["200 Connected"]


async def test_junk_is_refused_without_asking_anyone_and_the_proxy_serves_on(machine):
    put(machine.workspace / "ask.py", ASK)
    junk = ["", "CONNECT é.test:443", "CONNECT a.test:port", "CONNECT [:443", "GET /"]
    junk += ["CONNECT a$b.test:443", f"CONNECT {'a' * 300}.test:443", "CONNECT :443"]
    junk += ["CONNECT *.test:443", "GET https://a.test/"]
    hang_up = f"printf CONN >/dev/tcp/127.0.0.1/{proxy.PORT}"
    endless = f"head -c 9M /dev/zero >/dev/tcp/127.0.0.1/{proxy.PORT} || echo cut-$((1 + 1))"
    async with machine.running() as peer:
        talk = await peer.open()
        assert {answer[:3] for answer in await answers(talk, *junk)} == {"400"}
        assert "cut-2" in await talk.run(hang_up, endless)
        assert talk.minder.refused == []
        (answer,) = await answers(talk, "CONNECT files.test:443")
        assert "--allow-host files.test" in answer


async def test_a_projects_own_server_on_loopback_is_not_proxied(machine):
    script = """
import http.server, threading, urllib.request
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
for host in ("localhost", "127.0.0.1"):
    print(host, urllib.request.urlopen(f"http://{host}:{server.server_port}/").reason)
"""
    put(machine.workspace / "check.py", script)
    output = await machine.run("python3 check.py", allow_hosts=("files.test",))
    assert "localhost OK" in output
    assert "127.0.0.1 OK" in output
