"""Reaching a broker: shared secrets, TLS and WebSockets."""

import subprocess
from dataclasses import replace

import anyio
import pytest
from anyio.abc import SocketAttribute

import mesh
from mesh import Access, Link, Member
from tests.mesh.helpers import events, refusal, say, texts
from tests.mesh.relay import relay_to
from tests.support.broker import Broker, free_port
from tests.support.waiting import eventually

# nats-py gives aiohttp its timeout in a form that aiohttp has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:parameter 'timeout':DeprecationWarning")

ADA = Member("ada")


async def round_trip(client):
    text = "x" * 100_000
    await say(client, client, text)
    assert await texts(client.inbox(), 1) == [text]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """The file, and the server's configuration for it."""
    folder = tmp_path_factory.mktemp("tls")
    request = (
        "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(["openssl", *request.split()], cwd=folder, check=True, capture_output=True)
    config = f'tls {{ cert_file: "{folder}/cert.pem", key_file: "{folder}/key.pem", timeout: 30 }}'
    return folder / "cert.pem", config


@pytest.mark.parametrize(
    ("config", "userinfo"), [("token: s3cret", "s3cret"), ("user: u, password: s3cret", "u:s3cret")]
)
async def test_a_shared_secret_lets_us_in_and_a_wrong_one_is_denied(folder, config, userinfo):
    with Broker(folder, f"authorization {{ {config} }}") as broker:
        link = f"cotal://{userinfo}@127.0.0.1:{broker.port}/main"
        async with mesh.connect(Link.parse(link).access, ADA) as ada:
            await round_trip(ada)
        wrong = Link.parse(link.replace("s3cret", "s3cret2")).access
        assert "s3cret" not in await refusal(mesh.Denied, wrong, ADA)


async def test_the_first_server_that_answers_is_used(broker):
    nobody = f"127.0.0.1:{free_port()}"
    assert "nothing is listening" in await refusal(mesh.Unreachable, Access((nobody,), "main"), ADA)
    async with mesh.connect(Access((nobody, broker.url), "main"), ADA) as ada:
        await round_trip(ada)


async def test_a_port_that_says_nothing_is_unreachable(monkeypatch):
    monkeypatch.setattr("mesh.transport.DIAL_TIMEOUT", 0.1)
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as mute:
        for scheme in ("nats", "ws"):
            server = f"{scheme}://127.0.0.1:{mute.extra(SocketAttribute.local_port)}"
            complaint = await refusal(mesh.Unreachable, Access((server,), "main"), ADA)
            assert "did not answer" in complaint


async def test_a_broker_without_jetstream_says_how_to_start_it(folder):
    with Broker(folder, "jetstream: false") as broker:
        assert "-js" in await refusal(mesh.Unavailable, Access((broker.url,), "main"), ADA)


async def test_tls_needs_a_certificate_that_we_trust(folder, certificate, monkeypatch):
    path, config = certificate
    with Broker(folder, config) as broker:
        access = Link.parse(f"cotals://127.0.0.1:{broker.port}/main").access
        complaint = await refusal(mesh.Unreachable, access, ADA)
        assert f"tls://127.0.0.1:{broker.port} is not trusted" in complaint
        monkeypatch.setenv("SSL_CERT_FILE", str(path))
        async with mesh.connect(access, ADA) as ada:
            await round_trip(ada)


@pytest.mark.parametrize(("scheme", "tls"), [("nats", True), ("tls", False)])
async def test_a_server_without_tls_is_refused_before_anything_is_sent(broker, scheme, tls):
    async with relay_to(broker) as relay:
        access = Access((relay.url.replace("nats", scheme),), "main", mesh.Token("s3cret"), tls)
        assert "offers no TLS" in await refusal(mesh.Unreachable, access, ADA)
    assert relay.sent == b""


@pytest.mark.parametrize("scheme", ["ws", "wss"])
async def test_websockets_work_and_reconnect(folder, certificate, monkeypatch, logs, scheme):
    path, tls = certificate
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    listen = f"127.0.0.1:{free_port()}"
    config = f'websocket {{ listen: "{listen}", {tls if scheme == "wss" else "no_tls: true"} }}'
    with Broker(folder, config) as broker:
        access = Access((f"{scheme}://{listen}",), "main")
        async with mesh.connect(access, ADA) as ada:
            await round_trip(ada)
            broker.restart()
            await eventually(lambda: events(logs, "mesh.reconnected"))
            await round_trip(ada)
        if scheme == "ws":
            await refusal(mesh.Unreachable, replace(access, tls=True), ADA)
