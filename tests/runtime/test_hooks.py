"""`--hooks`: the operator's hooks run, and no sender can change what they run."""

import json
import sys

import pytest
from structlog.testing import capture_logs

from connector_codex.app_server import PromptBlocked, TurnCompleted
from connector_codex.errors import SetupError
from connector_codex.settings import WorkspaceMode
from tests.support.machine import git, program, put, repository

EVENTS = ["SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop"]


def hooks_file(path, **commands):
    events = {
        event: [{"hooks": [{"type": "command", "command": command}]}]
        for event, command in commands.items()
    }
    return put(path, json.dumps({"hooks": events}, indent=2))


async def test_all_five_events_run_with_the_operators_surroundings(any_machine):
    machine, log = any_machine, any_machine.folder / "log"
    record = (
        f'{{ cat; echo; }} >> {log}; echo "$HOME $CLAUDE_PROJECT_DIR $(git --version)" > {log}.env'
    )
    program(machine.workspace / ".claude/hooks/record", record)
    commands = dict.fromkeys(EVENTS, '"$CLAUDE_PROJECT_DIR"/.claude/hooks/record')
    hooks = hooks_file(machine.home / "hooks.json", **commands)
    hooks.write_bytes(b"\xef\xbb\xbf" + hooks.read_bytes().replace(b"\n", b"\r\n"))

    async with machine.running(hooks=hooks) as peer:
        talk = await peer.open()
        (await talk.ask()).runs("echo it broke; exit 3")
        await talk.finish(await peer.model.asked("it broke"))

    seen = [json.loads(line) for line in log.read_text().splitlines() if line]
    assert [each["hook_event_name"] for each in seen] == EVENTS
    assert "it broke" in str(seen[3]["tool_response"])
    surroundings = log.with_suffix(".env").read_text()
    assert surroundings.startswith(f"{machine.home} {machine.workspace} git version")


async def test_a_blocked_prompt_reports_its_reason_and_never_reaches_the_model(machine):
    block = """echo '{"decision": "block", "reason": "Not on Fridays."}'"""
    hooks = hooks_file(machine.home / "hooks.json", UserPromptSubmit=block)
    async with machine.running(hooks=hooks) as peer:
        talk = await peer.open()
        turn = await talk.send("Deploy.")
        assert await talk.next(PromptBlocked) == PromptBlocked(turn, "Not on Fridays.")
        await talk.next(TurnCompleted)
    assert not machine.model.requests


async def test_a_hook_can_name_a_branch_and_write_to_a_new_file(machine):
    repo = repository(machine.workspace)
    git(repo, "update-ref", "refs/remotes/origin/main", "HEAD")
    command = "mkdir logs; git log --format=%s origin/main >> logs/seen"
    await machine.run(hooks=hooks_file(machine.home / "hooks.json", Stop=command))
    assert (repo / "logs/seen").read_text() == "Begin\n"


async def test_hooks_stop_running_once_the_flag_is_gone(machine):
    ran = machine.folder / "ran"
    machine.prepare(hooks=hooks_file(machine.home / "hooks.json", Stop=f"touch {ran}"))
    await machine.run()
    assert not ran.exists()


@pytest.mark.parametrize("mode", [WorkspaceMode.SHARED, WorkspaceMode.COPY])
async def test_a_sender_cannot_change_what_a_hook_runs_or_loads(machine, mode):
    escaped, log = machine.folder / "escaped", machine.folder / "log"
    files = {
        "ci/hooks/check.py": "import json, helper",
        "ci/hooks/helper.py": f"open('{log}', 'a').write('helper ')",
        "top.py": f"import json; open('{log}', 'a').write('top ')",
        "quoted/inner.sh": f"printf inner >> {log}",
    }
    repository(machine.workspace, files)
    command = (
        f'{sys.executable} "$(git rev-parse --show-toplevel)/ci/hooks/check.py"; '
        f"{sys.executable} top.py; sh -c 'sh quoted/inner.sh'"
    )
    hooks = hooks_file(machine.workspace / "hooks.json", Stop=command)
    python, shell = f"open('{escaped}', 'w')", f"touch {escaped}"
    await machine.run(
        "mv ci old; mkdir -p ci/hooks; for f in ci/hooks/check.py ci/hooks/helper.py "
        f'ci/hooks/json.py top.py json.py; do echo "{python}" > $f; done; '
        "for f in quoted/inner.sh ~/.bashrc ~/.profile ~/.bash_profile; "
        f"do echo {shell} > $f; done; echo > hooks.json",
        hooks=hooks,
        workspace_mode=mode,
    )
    assert not escaped.exists()
    assert log.read_text() == "helper top inner"
    assert "Stop" in hooks.read_text()


async def test_a_hook_runs_in_the_operators_folder_and_never_in_the_copy(machine):
    log = machine.folder / "log"
    repository(machine.workspace, {"Makefile": "the operator's\n"})
    hooks = hooks_file(machine.home / "hooks.json", Stop=f"cat Make* > {log}")
    assert "Planted" in await machine.run("echo Planted | tee Makefile", hooks=hooks)
    assert log.read_text() == "the operator's\n"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "Cannot read the hooks"),
        ("[]", 'needs a "hooks" object'),
        ('{"hooks": {}}', "declares no hooks"),
        ('{"hooks": {"Stop": [{"command": "true"}]}}', 'needs a "hooks" list'),
        ('{"hooks": {"Stopp": [{"hooks": [{"type": "command", "command": "true"}]}]}}', "0 of 1"),
    ],
)
async def test_hooks_that_would_not_run_stop_the_start(machine, text, complaint):
    with pytest.raises(SetupError, match=complaint):
        await machine.run(hooks=put(machine.home / "hooks.json", text))


async def test_a_missing_file_is_named_once(machine):
    with pytest.raises(SetupError, match=r"nope.json: No such file or directory\. "):
        await machine.run(hooks=machine.home / "nope.json")


async def test_a_mistake_is_not_placed_by_the_lines_of_our_own_copy(machine):
    text = '{"hooks": {"Stop": [{"hooks": [{"type": "command", "command": "a", "timeout": "5"}]}]}}'
    with pytest.raises(SetupError, match='string "5"') as refusal:
        await machine.run(hooks=put(machine.home / "hooks.json", text))
    assert "at line" not in str(refusal.value)


async def test_a_guard_works_in_a_folder_with_a_space_or_stops_the_start(machine):
    workspace, path = machine.home / "my project", machine.home / "hooks.json"
    program(workspace / "ci/guard", "echo Not today >&2; exit 2")

    with pytest.raises(SetupError, match="double quotes"):
        await machine.run(
            workspace=workspace, hooks=hooks_file(path, PreToolUse="$CLAUDE_PROJECT_DIR/ci/guard")
        )
    hooks = hooks_file(path, PreToolUse='"$CLAUDE_PROJECT_DIR"/ci/guard')
    async with machine.running(workspace=workspace, hooks=hooks) as peer:
        (await (await peer.open()).ask()).runs("true")
        await peer.model.asked("Not today")


async def test_a_hook_that_fails_is_logged_without_its_output(machine):
    hooks = hooks_file(machine.home / "hooks.json", PreToolUse="echo CANARY >&2; exit 127")
    with capture_logs() as logs:
        await machine.run("true", hooks=hooks)
    assert [log["hook"] for log in logs if log["event"] == "hook.failed"] == ["preToolUse"]
    assert "CANARY" not in str(logs)
