"""What an operator sees when something is wrong, and the commands that look after a peer."""

import json
import os
import re
import shlex
import signal
import socket
import stat
import sys
from importlib import metadata

import anyio
import pytest

from connector_codex.cli.config.file import keys_of
from connector_codex.cli.config.flags import COMMAND_FLAGS
from mesh import Link
from tests.support.user import ROOT


@pytest.fixture
def link(space):
    return ("--link", Link(space.access))


@pytest.fixture
def profile(user, model):
    return ("--codex-home", model.profile(user.home))


@pytest.fixture
def no_broker():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield ("--server", f"nats://127.0.0.1:{unused.getsockname()[1]}")


def last_line(result):
    assert result.code == 1
    assert "Traceback" not in result.err
    line = result.err.splitlines()[-1]
    assert line.startswith("[cotal-codex] ")
    return line


async def test_join_never_falls_back_to_the_stand_in(user, link):
    assert "not logged in" in last_line(await user.runs("join", *link))


async def test_join_names_a_missing_codex(user, link, profile):
    assert "absent" in last_line(await user.runs("join", *link, *profile, "--codex-bin", "absent"))


async def test_join_names_a_broker_that_it_cannot_reach(user, no_broker, profile):
    assert "127.0.0.1" in last_line(await user.runs("join", *no_broker, *profile))


@pytest.mark.parametrize("flag", ["--space", "--role", "--channel"])
async def test_join_refuses_a_flag_that_disagrees_with_the_grants(user, auth_space, profile, flag):
    access, _ = await auth_space.admit("codex", role="review", channels=["general"])
    creds = ("--server", access.servers[0], "--creds", access.auth.path)
    line = last_line(await user.runs("join", *creds, *profile, flag, "other"))
    assert re.search("The credentials .*other", line)


async def test_join_loads_no_other_commands_library_and_exits_0_on_ctrl_c(user, link, profile):
    program = [sys.executable, "-X", "importtime", *user.program[1:]]
    async with user.starts("join", *link, *profile, program=program) as peer:
        await peer.shows('"event": "peer.online"')
        peer.process.send_signal(signal.SIGINT)
        result = await peer.ends()
    loaded = set(re.findall(r"^import time:.*\| +(\S+)$", result.err, re.MULTILINE))

    assert result.code == 0
    assert "nats" in loaded
    assert not loaded & {"prompt_toolkit", "markdown_it", "rich.console", "httpx2"}


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(("command", "code"), [("join", 0), ("chat", 0), ("ask", 130)])
async def test_a_stop_during_the_imports_is_a_clean_one_too(user, link, command, code, stop):
    user.program = [sys.executable, "-X", "importtime", *user.program[1:]]
    async with user.starts(command, *link) as running:
        await running.shows("cyclopts")
        running.process.send_signal(stop)
        result = await running.ends()
    assert (result.code, "Traceback" in result.err) == (code, False)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("who --json >/dev/full", "No space left"),
        ("ask <&-", "The message is empty"),
        ("doctor --model \"$(printf 'caf\\351')\"", "UTF-8"),
    ],
)
async def test_odd_streams_and_bytes_get_one_line(user, link, profile, line, complaint):
    flags = shlex.join(map(str, [*link, *(profile if "doctor" in line else ())]))
    result = await user.runs("-c", f"{shlex.join(user.program)} {line} {flags}", program=["sh"])
    assert complaint in last_line(result)
    assert result.err.count("\n") == 1


async def test_output_that_nobody_reads_ends_the_command_quietly(user, link):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        argv = [*user.program, "who", "--json", *map(str, link)]
        result = await anyio.run_process(argv, stdout=pipe, env=user.env, check=False)
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.parametrize("command", ["up", "join", "doctor"])
@pytest.mark.parametrize("inside", [".", ".state"])
async def test_a_state_folder_that_is_refused_is_left_as_it_was(user, link, command, inside):
    user.workspace.chmod(0o775)
    (user.workspace / "peer.log").write_text("mine")

    result = await user.runs(command, "--state-dir", inside, *(link if command != "up" else ()))

    assert (result.code, "overlap" in result.out + result.err) == (1, True)
    assert {path.name: path.read_text() for path in user.workspace.iterdir()} == {
        "peer.log": "mine"
    }
    assert stat.S_IMODE(user.workspace.stat().st_mode) == 0o775


@pytest.mark.parametrize("args", ["--version", "--help", "join --help", "usage --help"])
async def test_help_and_version_load_neither_the_mesh_nor_the_host(user, args):
    result = await user.runs(*args.split(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (result.code, "connector_codex.cli.app" in result.err) == (0, True)
    assert not re.findall(r"\| +(?:mesh|connector_codex\.host)\b", result.err)
    assert args == "join --help" or len(result.out.splitlines()) <= (24 if "usage" in args else 36)


async def test_doctor_passes_a_sound_set_up_without_calling_the_model(user, link, profile, model):
    result = await user.runs("doctor", *link, *profile, "--json")
    report = json.loads(result.out)
    assert (result.code, report["ok"], model.requests) == (0, True, [])
    assert {"broker", "sandbox", "state folder"} <= {check["name"] for check in report["checks"]}


async def test_doctor_reports_every_fault_and_no_secret(user, no_broker):
    result = await user.runs("doctor", *no_broker, env={"COTAL_TOKEN": "hunter2"})
    failed = [line for line in result.out.splitlines() if line.startswith("FAIL")]
    assert result.code == 1
    assert [line.split()[1] for line in failed] == ["login", "broker"]
    assert "hunter2" not in result.out + result.err


async def test_login_is_for_the_peer_that_the_same_flags_name(user, link):
    result = await user.runs("login", *link, "--", "--with-api-key", input="sk-made-up\n")
    assert result.code == 0, result.err
    assert (await user.runs("doctor", *link)).code == 0
    assert (await user.runs("doctor", *link, "--name", "other")).code == 1
    assert not (user.home / ".codex/auth.json").exists()


async def test_version_help_and_completion(user):
    version = metadata.version("cotal-codex")
    assert (await user.runs("--version")).out == f"cotal-codex {version}\n"
    helped = (await user.runs("join", "--help")).out
    assert ("Examples" in helped, "bool" in helped) == (True, False)
    assert '"week" for --by' in (await user.runs("usage", "--by", "week")).err
    assert (await user.runs("jion")).err.endswith('"join"? See --help.\n')
    assert (await user.runs("--install-completion", "--shell", "bash")).code == 0
    [script] = (path for path in user.home.rglob("cotal-codex") if path.is_file())
    assert "--turn-timeout" in script.read_text()


def test_the_manual_names_every_command_and_flag():
    manual = (ROOT / "docs/cli.md").read_text()
    for name, kind in COMMAND_FLAGS.items():
        flags = [f"--{key}" for key in keys_of(kind)]
        assert [word for word in (name, *flags) if word not in manual] == []


async def test_with_no_flags_status_means_the_peer_that_last_ran_here(user, space, profile):
    elsewhere = user.home / "elsewhere"
    elsewhere.mkdir()
    async with user.starts("up", cwd=elsewhere) as up:
        await up.shows("is online")
        assert "No peer has run" in last_line(await user.runs("status"))

        await user.runs("doctor")
        user.makes_current(space.access)
        async with user.starts("join", *profile) as peer:
            await peer.shows("peer.online")
        status = json.loads((await user.runs("status", "--json")).out)
    assert "/peers/" in status["state_dir"]


async def test_running_the_module_imports_nothing_from_the_current_folder(user):
    for name in ("shutil", "pathlib", "signal", "typing", "mesh", "uvloop"):
        (user.workspace / f"{name}.py").write_text("raise SystemExit('planted')")

    result = await user.runs("--version", program=[sys.executable, "-m", "connector_codex"])

    assert result.out.startswith("cotal-codex "), result.err


@pytest.mark.parametrize("command", [["ask", "--timeout=0.1", "Hello."], ["chat"], ["who"]])
async def test_a_persons_commands_load_none_of_the_host(user, space, command):
    program = [sys.executable, "-P", "-X", "importtime", "-m", "connector_codex"]
    access, _ = await space.admit("ada")

    result = await user.runs(*command, "--server", access.servers[0], program=program)

    assert "connector_codex.cli.commands" in result.err
    assert not re.findall(r"connector_codex\.(?:host|runtime|app_server)\S*", result.err)
