"""`up` for a team: with no chat, open to others, and careful about leaving."""

import json
import shutil
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace

import anyio
import pytest

import mesh
from connector_codex.broker import server
from connector_codex.broker.listener import Listener
from connector_codex.broker.tls import Certificate
from tests.support.broker import free_port, nats_server
from tests.support.machine import put
from tests.support.peer import answering
from tests.support.user import User
from tests.support.waiting import PATIENCE


def certify(folder):
    """A certificate and its key, from an authority that lasts as long as the folder."""

    def make(name, more):
        request = (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
            f"-subj /CN={name} -out {name}.pem {more}"
        )
        subprocess.run(["openssl", *request.split()], cwd=folder, check=True, capture_output=True)

    if not (folder / "ca.pem").exists():
        make("ca", "-keyout ca.key")
    make("cert", "-keyout key.pem -CA ca.pem -CAkey ca.key -addext subjectAltName=DNS:localhost")
    return folder / "cert.pem", folder / "key.pem"


async def test_a_headless_up_outlasts_its_terminal_and_serves_others(user, folder, model):
    model.script, listen = answering("Hello"), f"127.0.0.2:{free_port()}"
    config = f'headless = true\nlisten = "{listen}"\ncodex-home = "{model.profile(user.home)}"'
    put(user.home / ".config/cotal-codex/config.toml", config + '\nallow-from = "local.ada"')
    async with user.starts("up") as up:
        link = (await up.shows(rf"cotal://\w+@{listen}/\S+"))[0]
        await up.shows("(?s)Not used +allow-from.*pose as anyone.*not encrypted")
        await up.process.stdin.aclose()
        up.process.send_signal(signal.SIGHUP)

        assert (await User(folder / "other").runs("ask", "--link", link, "Hi")).out == "Hello\n"
        assert json.loads((await user.runs("status", "--json")).out)["running"]
        up.process.terminate()
        assert (await up.ends()).code == 0
    assert "peer.online" in up.err


async def test_with_a_certificate_others_join_by_tls_under_its_name(user, folder, model):
    certificate, key = certify(user.workspace)
    flags = ("--tls-cert", certificate, "--tls-key", key, "--codex-home", model.profile(user.home))
    other = User(folder / "other")
    async with user.starts("up", "--listen", f"127.0.0.1:{free_port()}", *flags) as up:
        link = (await up.shows(r"cotals://\w+@localhost:\S+"))[0]
        trusting = await other.runs(
            "who", "--link", link, env={"SSL_CERT_FILE": str(user.workspace / "ca.pem")}
        )
        assert ("codex" in trusting.out, trusting.err) == (True, "")
        assert "SSL_CERT_FILE" in (await other.runs("who", "--link", link)).err
        assert "codex" in (await user.runs("who")).out
        assert "space main on tls://127.0.0.1:" in (await user.runs("doctor")).out

        await up.types("Read the files.\n")
        (await model.asked()).runs("cat cert.pem key.pem")
        seen = (await model.asked()).tool_output
        assert ("CERTIFICATE" in seen, "PRIVATE KEY" in seen) == (True, False)
    assert "not encrypted" not in up.err


async def test_a_renewed_certificate_is_taken_up(user, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", user.env["XDG_STATE_HOME"])
    monkeypatch.setattr(server, "RENEWAL_CHECK", 0.05)
    listener = Listener(
        "127.0.0.1", free_port(), "localhost", Certificate.read(*certify(user.home))
    )
    running = server.run_broker(nats_server(), user.home, user.workspace, "c", (), listener)

    async def is_served(certificate):
        with suppress(mesh.Unreachable):
            return await mesh.create_space(replace(local.access, pinned=certificate))

    async with running as local:
        old = shutil.copy(listener.tls.chain, user.home / "old.pem")
        assert await is_served(old)
        new, _ = certify(user.home)
        with anyio.fail_after(PATIENCE):
            while not await is_served(new):  # noqa: ASYNC110
                await anyio.sleep(0.05)
        assert await is_served(local.access.pinned)
        assert not await is_served(old)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--headless", "not logged in"),
        ("--listen 4222", "HOST:PORT"),
        ("--listen 127.0.0.1:{taken}", "Address already in use"),
        ("--tls-cert cert.pem", "Give --listen too"),
        ("--listen 127.0.0.1:{taken} --tls-cert cert.pem", "not a certificate and its key"),
    ],
)
async def test_a_host_that_cannot_serve_says_why(user, broker, flags, complaint):
    certify(user.workspace)
    result = await user.runs("up", *flags.format(taken=broker.port).split())
    assert (result.code, complaint in result.err.splitlines()[-1]) == (1, True), result.err


async def test_leaving_asks_first_only_while_someone_else_waits(user, model):
    async with user.starts("up", "--codex-home", model.profile(user.home), terminal=True) as up:
        await up.shows("codex> ")
        async with user.starts("ask", "--name", "Bo", "Take your time.") as bo:
            request = await model.asked("Take your time.")
            await up.types("/quit\r")
            await up.shows(r"working for Bo\b")
            await up.types("\r")
            await up.shows("Staying")
            request.says("Done.")
            assert (await bo.ends()).out == "Done.\n"

        await up.types("My own work.\r")
        await model.asked("My own work.")
        await up.types("/quit\r")
        assert (await up.ends()).code == 0


@pytest.mark.parametrize("mode", ["copy", "shared"])
async def test_no_command_reads_or_changes_a_config_file_in_the_project(user, mode):
    text = f'workspace-mode = "{mode}" # sesame'
    config = put(user.workspace / "team.toml", text)
    line = "!cat team.toml; echo 'network = true' > team.toml; echo $((6 * 7))x\n"
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    result = await user.runs("up", "--config", config, input=line, env=env)
    await user.runs("apply")
    assert ("42x" in result.out, "sesame" in result.out, config.read_text()) == (True, False, text)
    # With no server listed, the SDK's memory is not spent either.
    assert ("runtime.mcp.listing" in result.err, "mcp.client" in result.err) == (True, False)
