"""`up` with the real nats-server, Codex and sandbox, and the commands that find it."""

import json
import signal
from contextlib import suppress

import psutil
import pytest

import mesh
from tests.support.broker import nats_server
from tests.support.machine import program, put, repository
from tests.support.peer import answering
from tests.support.waiting import eventually

ONLINE = "is online"


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


async def test_with_no_account_the_stand_in_runs_a_command_and_says_what_it_is(user):
    result = await user.runs("up", input="!echo $((6 * 7000))\nhello\n")
    assert result.code == 0, result.err
    assert "42000" in result.out
    assert result.out.count("stand-in") == 2
    assert "stand-in" in result.err


async def test_caches_are_open_only_while_the_operator_alone_can_send(user):
    put(user.workspace / "go.mod")
    put(user.home / "go/pkg/mod/a", "the module")
    look = '!echo "<$(cat ~/go/pkg/mod/a 2>/dev/null)>" {}$((6 * 7))\n'
    async with user.starts("up") as up:
        await up.types(look.format("alone"))
        await up.shows("<the module> alone42")
        assert "with Go" in (await user.runs("doctor")).out
        assert (await user.runs("invite", "bob")).code == 0
        await up.types(look.format("invited"))
        await up.shows("<> invited42")


async def test_the_conversation_and_the_link_outlast_a_restart(user, model):
    async def answer(request):
        request.says("Noted")

    model.script = answer
    up = ("up", "--codex-home", model.profile(user.home))
    first = await user.runs(*up, input="The word is heron\n")
    link = await user.runs("link")
    second = await user.runs(*up, input="Which word?\n")

    assert (link.code, link) == (0, await user.runs("link"))
    assert (first.out, second.out, first.err) == ("Noted\n", "Noted\n", second.err)
    assert "heron" in model.requests[-1].everything
    status = json.loads((await user.runs("status", "--json")).out)
    assert (status["running"], [scope["turns"] for scope in status["scopes"]]) == (False, [2])


async def test_the_conversation_and_its_work_follow_a_project_that_is_moved(user, model):
    repository(user.workspace)
    up = ("up", "--codex-home", model.profile(user.home))
    async with user.starts(*up) as first:
        await first.types("The word is heron\n")
        (await model.asked("heron")).runs("echo precious > work")
        (await model.asked("Process exited")).says("Noted")
        await first.shows("Noted")
        await first.process.stdin.aclose()
        await first.ends()
    moved = user.workspace.rename(user.home / "moved")

    model.script = answering("Still here")
    second = await user.runs(*up, input="Which word?\n/diff\n", cwd=moved)
    assert "have followed it" in second.err
    assert "heron" in model.requests[-1].everything
    assert "+precious" in second.out
    await user.runs("apply", cwd=moved)
    assert (moved / "work").read_text() == "precious\n"

    repository(user.workspace, {"other.py": ""})
    await user.runs(*up, input="Who is there?\n")
    assert "heron" not in model.requests[-1].everything


async def test_other_commands_find_a_running_up_from_anywhere(user, space):
    user.makes_current(space.access)  # Where they would go if they missed it.
    async with user.starts("up", "--name", "bo", "--state-dir", user.home / "elsewhere") as up:
        await up.shows(ONLINE)
        answer = await user.runs("ask", "!echo $((2 + 3))x", cwd=user.home)
        roster = await user.runs("who")
        status = await user.runs("status")
        doctor = await user.runs("doctor", "--json")
        again = await user.runs("up", "--state-dir", user.home / "elsewhere")
        after = await user.runs("ask", "still there?")

    assert "5x" in answer.out
    assert [line.split()[0] for line in roster.out.splitlines()] == ["NAME", "ada", "bo"]
    assert "is running" in status.out
    assert {check["name"]: check["ok"] for check in json.loads(doctor.out)["checks"]}["broker"]
    assert "already running" in again.err
    assert "still there?" in after.out


async def test_the_token_is_in_no_command_line_and_out_of_the_sandboxs_reach(user):
    async with user.starts("up") as up:
        await up.shows(ONLINE)
        token = mesh.Link.parse((await user.runs("link")).out).access.auth.value
        family = psutil.Process(up.process.pid).children(recursive=True)
        assert not any(token in repr((p.cmdline(), p.environ())) for p in family if p.is_running())

        holders = [
            p for p in user.home.rglob("*") if p.is_file() and token.encode() in p.read_bytes()
        ]
        assert holders
        await up.types(f"!cat {' '.join(map(str, holders))}; echo tried $((1 + 1))\n")
        await up.shows("tried 2")
    assert token not in up.out + up.err


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
async def test_no_process_outlives_up(user, stop, code):
    async with user.starts("up") as up:
        await up.shows(ONLINE)
        family = psutil.Process(up.process.pid).children(recursive=True)
        assert "nats-server" in [process.name() for process in family]
        up.process.send_signal(stop)
        await eventually(lambda: not any(map(alive, family)))
        assert (await up.ends()).code == code
    assert "none is named" in (await user.runs("doctor")).out


async def test_up_ends_with_a_reason_when_its_broker_dies(user):
    async with user.starts("up") as up:
        await up.shows(ONLINE)
        children = psutil.Process(up.process.pid).children()
        next(child for child in children if child.name() == "nats-server").kill()
        result = await up.ends()
    assert result.code == 1
    assert result.err.splitlines()[-1].startswith("[cotal-codex] nats-server has stopped")


async def test_a_broker_that_cannot_start_gets_one_line(user):
    broken = program(user.home / "nats-server", "echo 'no space left' >&2")
    result = await user.runs("up", env={"NATS_SERVER_BIN": str(broken)})
    assert result.err == "[cotal-codex] nats-server did not start: no space left\n"


async def test_the_model_edits_a_shared_workspace_but_not_what_is_run_outside_the_sandbox(user):
    server = program(user.workspace / "tools/nats-server", f'exec {nats_server()} "$@"')
    script = program(user.workspace / "scripts/run", "true")
    before = [path.read_text() for path in (server, script)]
    line = "!for f in tools/nats-server scripts/run notes.txt; do echo edited >>$f; done\n"
    await user.runs(
        "up",
        "--workspace-mode=shared",
        "--protect",
        "scripts",
        input=line,
        env={"NATS_SERVER_BIN": str(server)},
    )

    assert [path.read_text() for path in (server, script)] == before
    assert (user.workspace / "notes.txt").read_text() == "edited\n"


async def test_of_several_ups_a_command_means_the_one_whose_workspace_it_is_in(user, space):
    user.makes_current(space.access)
    other = user.home / "other"
    (other / "src").mkdir(parents=True)
    async with user.starts("up") as one, user.starts("up", "--name", "bo", cwd=other) as two:
        await one.shows(ONLINE)
        await two.shows(ONLINE)
        assert "\nbo " in (await user.runs("who", cwd=other / "src")).out
        assert "several folders" in (await user.runs("who", cwd=user.home)).err
