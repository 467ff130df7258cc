"""`up` for a team: with no chat, open to others, and careful about leaving."""

import json
import signal

import pytest

import mesh
from tests.support.broker import free_port
from tests.support.certificates import certify
from tests.support.machine import put
from tests.support.peer import answering
from tests.support.user import User

pytestmark = pytest.mark.slow


async def test_a_headless_up_outlasts_its_terminal_and_serves_others(user, folder, model):
    model.script, listen = answering("Hello"), f"127.0.0.2:{free_port()}"
    config = f'headless = true\nlisten = "{listen}"\ncodex-home = "{model.profile(user.home)}"'
    put(
        user.home / ".config/cotal-codex/config.toml",
        config
        + '\nallow-from = "bo"\napprovals = "ask"\nallow-model = ["small"]\nallow-effort = ["low"]',
    )
    async with user.starts("up") as up:
        await up.shows("Not invited +bo,")
        await up.process.stdin.aclose()
        up.process.send_signal(signal.SIGHUP)

        bo, eve = User(folder / "bo"), User(folder / "eve")
        bos, eves = [(await user.runs("invite", name)).out.strip() for name in ("bo", "eve")]
        assert f"@{listen}/" in bos
        lines = "Hi\n/model large\n/effort high\n/effort low\n/model small\n"
        said = await bo.runs("chat", "--link", bos, input=lines)
        assert said.out.splitlines() == [
            "Hello",
            "The effort here is now low.",
            "The model here is now small.",
        ]
        assert said.err.count("My operator does not allow") == 2
        posing = await eve.runs("ask", "--link", eves, "--name", "bo", "Hi")
        assert (posing.code, "takes no requests from you" in posing.err) == (2, True)
        assert (await user.runs("ask", "Hi")).out == "Hello\n"
        token = mesh.Link.parse((await user.runs("link")).out).access.auth.value
        assert json.loads((await user.runs("status", "--json")).out)["running"]
        up.process.terminate()
        assert (await up.ends()).code == 0
    assert "peer.online" in up.err
    assert token not in up.out + up.err + bos
    assert mesh.Link.parse(bos).access.auth.ticket not in up.out + up.err


async def test_with_a_certificate_others_join_by_tls_under_its_name(user, folder, model):
    certificate, key = certify(user.workspace)
    flags = ("--tls-cert", certificate, "--tls-key", key, "--codex-home", model.profile(user.home))
    flags += ("--include", certificate)
    other = User(folder / "other")
    async with user.starts("up", "--listen", f"127.0.0.1:{free_port()}", *flags) as up:
        await up.shows("is online")
        link = (await user.runs("invite", "bo")).out.strip()
        assert ("@localhost:" in link, "key=" in link) == (True, False)
        trusting = await other.runs(
            "who", "--link", link, env={"SSL_CERT_FILE": str(user.workspace / "ca.pem")}
        )
        assert ("codex" in trusting.out, trusting.err) == (True, "")
        assert "SSL_CERT_FILE" in (await other.runs("who", "--link", link)).err

        await up.types("Read the files.\n")
        (await model.asked()).runs("cat cert.pem key.pem")
        seen = (await model.asked()).tool_output
        assert ("CERTIFICATE" in seen, "PRIVATE KEY" in seen) == (True, False), seen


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
