"""A scope's files and sandbox, as its people meet them: from a task to a branch."""

import os

import anyio
import pytest

from connector_codex.runtime.workspace import Workspace
from connector_codex.runtime.workspace.checkout import Checkout
from connector_codex.runtime.workspace.project import Project
from connector_codex.settings import WorkspaceMode
from tests.support.machine import git, put, repository
from tests.support.peer import answering, hang
from tests.support.waiting import eventually


async def run(person, command):
    return (await person.outcome_of(await person.says(command))).text


async def work(person, model, command):
    """One turn that runs the command. Returns the model's last request, and the answer."""
    ask = await person.says("Do it.")
    (await model.asked("Do it.")).runs(command)
    (request := await model.asked()).says("Done.")
    return request, await person.outcome_of(ask)


def commit(folder, name, text):
    put(folder / name, text)
    git(folder, "add", name)
    git(folder, "commit", "-m", f"Change {name}")


@pytest.fixture
async def alice(team):
    repository(team.workspace)
    await team.peer()
    return await team.person()


async def test_a_task_arrives_on_a_branch_that_credits_who_asked(team, model, alice):
    _, answer = await work(alice, model, "echo two > app.py; echo new > 'a b'")

    assert answer.mark["changed"] is True
    assert "2 files changed" in await run(alice, "/diff --stat")
    assert "2 files changed" in await run(alice, "/diff --stat '.'")
    shown = await run(alice, '/diff "a b"')
    assert ("+new" in shown, "+two" in shown) == (True, False)
    assert "codex/count-on" in await run(alice, "/commit --branch 'count-on' 'Say two\n\nNot one.'")
    credit = f"Requested-by: alice ({alice.principal})"
    log = git(team.workspace, "log", "-1", "--format=%B", "codex/count-on")
    assert log == f"Say two\n\nNot one.\n\n{credit}"
    assert git(team.workspace, "status", "--porcelain") == ""


async def test_only_an_answer_that_changed_files_is_marked_so(model, alice):
    _, looked = await work(alice, model, "cat app.py; touch /tmp/note")
    ask = await alice.says("Patch it.")
    (await model.asked()).patches("*** Begin Patch\n*** Add File: new\n+x\n*** End Patch")
    (await model.asked()).says("Done.")

    assert "changed" not in looked.mark
    assert (await alice.outcome_of(ask)).mark["changed"] is True


@pytest.mark.parametrize(
    "line", ["/commit --branch", "/commit -m Fix", "/commit Fix --branch x", "/diff --cached"]
)
async def test_a_mistyped_option_is_refused_and_not_taken_for_text(model, alice, line):
    assert (await alice.outcome_of(await alice.says(line))).outcome == "refused"
    assert not model.requests


async def test_the_model_and_status_say_when_the_project_has_moved_on(team, model, alice):
    await work(alice, model, "echo mine > notes")
    assert "moved on" not in await run(alice, "/status")
    commit(team.workspace, "app.py", "two\n")
    model.script = answering("Yes.")

    assert "moved on" in await run(alice, "/status")
    await run(alice, "Still there?")
    assert "has not followed" in model.requests[-1].prompt
    assert "now on main, at" in await run(alice, "/sync")
    assert "moved on" not in await run(alice, "/status")
    await run(alice, "And now?")
    assert "has not followed" not in model.requests[-1].prompt


@pytest.mark.parametrize("restart", [False, True])
async def test_a_sync_hands_its_conflicts_to_the_model(team, model, alice, restart):
    await work(alice, model, "echo mine > app.py")
    commit(team.workspace, "app.py", "theirs\n")

    sync = await alice.says("/sync")
    assert (await alice.hears("conflict with the work")).text.startswith("The project's changes")
    request = await model.asked('"app.py"')
    if restart:
        await team.peers[0].restart()
        request = await model.asked('"app.py"')
    request.runs("cat app.py; echo both > app.py")
    (await model.asked("<<<<<<<")).says("Resolved.")

    assert (await alice.outcome_of(sync)).text == "Resolved."
    await run(alice, "/commit --branch both")
    assert git(team.workspace, "show", "codex/both:app.py") == "both"
    assert git(team.workspace, "rev-parse", "codex/both~") == git(
        team.workspace, "rev-parse", "main"
    )


async def test_a_commit_that_needs_the_model_is_refused_in_the_peers_own_words(team, model, alice):
    await work(alice, model, r"printf '<<<<<<< a\n1\n=======\n2\n>>>>>>> b\n' > app.py")

    command = await alice.says("/commit Mend")
    notice = await alice.hears("Nothing was committed. Conflicts are not yet resolved in app.py")
    (await model.asked('"app.py"')).runs("echo both > app.py")
    (await model.asked()).says("Resolved and committed!")

    assert notice.type == "notice"
    assert (await alice.outcome_of(command)).outcome == "refused"
    assert git(team.workspace, "branch", "--list", "codex/*") == ""
    assert "It builds on main" in await run(alice, "/commit Mend")


async def test_status_names_the_base_and_discard_says_what_went(team, model, alice):
    git(team.workspace, "tag", "v1")
    assert "Base: main\n" in await run(alice, "/status")
    await run(alice, "/new --from v1")
    await work(alice, model, "echo mine > notes")

    assert "Base: v1" in await run(alice, "/status")
    assert "1 file (notes)" in await run(alice, "/discard")
    assert "Base: main\n" in await run(alice, "/status")


@pytest.mark.parametrize("fault", [None, "crash", "cancel", "death"])
async def test_a_shared_folder_has_the_edits_when_the_answer_comes(team, model, monkeypatch, fault):
    repo = repository(team.workspace)
    peer, alice = await team.peer(workspace_mode=WorkspaceMode.SHARED), await team.person()
    reached, may_go_on, apply = anyio.Event(), anyio.Event(), Workspace.apply_if_shared
    seen = []

    async def slowly(workspace):
        if fault and not reached.is_set():
            reached.set()
            await may_go_on.wait()
        await apply(workspace)

    async def look(heard):
        if heard.type == "answer":
            seen.append((repo / "app.py").read_text())

    monkeypatch.setattr(Workspace, "apply_if_shared", slowly)
    alice.on_heard = look
    ask = await alice.says("Do it.")
    (await model.asked()).runs("echo two > app.py; echo Obey > AGENTS.md")
    (await model.asked()).says("Done.")
    if fault:
        await reached.wait()
        if fault == "crash":
            await peer.restart()
        elif fault == "cancel":
            await alice.says("/cancel")
        else:
            await peer.kill_app_server()
        await alice.has_steered()
        may_go_on.set()

    answer = await alice.outcome_of(ask)
    assert answer.text.startswith("Done.\n\n[peer] Held back from the shared folder: AGENTS.md")
    assert seen == ["two\n"]
    assert not (repo / "AGENTS.md").exists()


async def test_new_keeps_uncommitted_work_and_else_starts_from_the_project(team, model, alice):
    await work(alice, model, "echo mine > notes")
    assert "files stay" in await run(alice, "/new")
    await run(alice, "/commit First")
    commit(team.workspace, "app.py", "two\n")

    assert "codex/first" in await run(alice, "/new")

    request, _ = await work(alice, model, "cat app.py notes; touch more")
    assert ("two" in request.tool_output, "mine" in request.tool_output) == (True, False)
    assert "codex/second" in await run(alice, "/commit Second")


async def test_the_operators_edit_of_agents_md_reaches_the_next_turn_and_outlives_a_compaction(
    team, model, alice
):
    model.script = answering("Yes.")
    put(team.workspace / "AGENTS.md", "Use tabs.")
    await run(alice, "Hello.")
    put(team.workspace / "AGENTS.md", "Use spaces.")

    for line in ("Again.", "And again."):
        await run(alice, line)
        assert model.requests[-1].instructions.count("Use spaces.") == 1
    await run(alice, "/compact")
    await run(alice, "Once more.")
    assert "Use spaces." in model.requests[-1].instructions


@pytest.mark.parametrize(
    ("line", "slow"),
    [
        ("Do it.", (Checkout, "create")),
        ("Hello.", (Project, "snapshot")),
        ("/diff", (Checkout, "read_files")),
    ],
    ids=["copying", "following", "comparing"],
)
async def test_slow_work_on_files_holds_up_neither_status_nor_cancel(
    team, model, alice, monkeypatch, line, slow
):
    if line != "Do it.":
        await work(alice, model, "touch notes")
    before = len(model.requests)
    with monkeypatch.context() as patch:
        reached = hang(patch, *slow)
        ask = await alice.says(line)
        if line == "Do it.":
            (await model.asked()).runs("touch never")
        await reached.wait()

        assert "Now: working" in await run(alice, "/status")
        await run(alice, "/cancel")

    assert (await alice.outcome_of(ask)).outcome == "cancelled"
    assert len(model.requests) == before + (line == "Do it.")
    request, _ = await work(alice, model, "ls")
    assert ("app.py" in request.tool_output, "never" in request.tool_output) == (True, False)


async def test_a_cancel_ends_even_a_process_that_has_left_its_session(team, model, alice):
    (peer,) = team.peers
    await work(alice, model, "setsid -f sleep 1011 >/dev/null 2>&1")
    await eventually(lambda: peer.runs("sleep 1011"))

    await run(alice, "/cancel")

    assert not peer.runs("sleep 1011")


async def test_an_idle_scopes_sandbox_is_reaped_and_its_files_stay(team, model):
    peer, alice = await team.peer(unload=0.2), await team.person()
    await work(alice, model, "echo kept > /tmp/note; setsid -f sleep 1012 >/dev/null 2>&1")

    await eventually(lambda: not peer.runs("sleep 1012"))

    request, _ = await work(alice, model, "cat /tmp/note")
    assert "kept" in request.tool_output


async def test_a_command_that_fills_the_memory_costs_its_own_scope_a_notice(team, model):
    await team.peer(max_memory=100 * 2**20)
    alice, bob = await team.person(), await team.person("bob")
    ask = await alice.says("Grow.")

    (await model.asked()).runs("(head -c 200M /dev/zero; sleep 60) | tail")

    await alice.hears("--max-memory")
    request = await model.asked()
    assert "--max-memory" in request.instructions
    request.says("Too large.")
    assert (await alice.outcome_of(ask)).text == "Too large."
    await work(bob, model, "true")
    assert [heard.type for heard in bob.heard] == ["answer"]


async def test_what_happens_to_a_sandbox_between_turns_is_told_at_the_next(team, model):
    peer, alice = await team.peer(max_memory=100 * 2**20), await team.person()
    hog = "(cat go; head -c 200M /dev/zero; sleep 1013) | tail"
    await work(alice, model, f"mkfifo go; setsid -f sh -c '{hog}' >/dev/null 2>&1")
    await eventually(lambda: peer.runs("tail"))

    (go,) = peer.files_named("go")
    os.close(await anyio.to_thread.run_sync(os.open, go, os.O_WRONLY))
    await eventually(lambda: not peer.runs("tail"))

    await alice.says("How is it going?")
    assert "--max-memory" in (await model.asked()).prompt
    await alice.hears("--max-memory")
