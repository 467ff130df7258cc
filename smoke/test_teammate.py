"""The installed command, a real broker and the real Codex, with the model in each of its modes."""

import json
import re
import signal
import subprocess

import anyio
import psutil
import pytest

import mesh
from tests.support.peer import COMMAND, answering, is_dead
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


async def test_a_dm_a_mention_and_an_anycast_each_get_work_done(installed, any_model):
    peer, alice = await installed.process(role="coder"), await installed.person()

    for ask, audience in [
        (alice.says, mesh.Direct(alice.principal)),
        (alice.mentions, mesh.Channel("general")),
        (alice.anycasts, mesh.Direct(alice.principal)),
    ]:
        message = await ask("Work it out.")
        (await any_model.asked("Work it out.")).runs("echo $((6 * 7000))")
        (await any_model.asked("42000")).says("It is 42000.")
        answer = await alice.outcome_of(message)
        assert (answer.text, answer.address) == ("It is 42000.", audience)
    await peer.has_settled_all()


async def test_a_follow_up_steers_and_a_cancel_interrupts(installed, any_model):
    peer, alice = await installed.process(), await installed.person()
    ask = await alice.says("Start.")
    request = await any_model.asked()

    follow_up = await alice.says("Then rest.")
    await alice.has_steered()
    request.runs("true")
    (await any_model.asked("Then rest.")).runs("sleep 1004")
    await eventually(lambda: peer.runs("sleep 1004"))
    cancel = await alice.says("/cancel")

    assert (await alice.outcome_of(ask)).covers == [ask.id, follow_up.id, cancel.id]
    await eventually(lambda: not peer.runs("sleep 1004"))
    assert peer.scopes()[f"dm:{alice.principal}"].turns == 1


async def test_a_secret_in_one_dm_reaches_no_other_scope(installed, any_model):
    await installed.process()
    alice, bob = await installed.person(), await installed.person("bob")
    ask = await alice.says("The password is walrus.")
    (await any_model.asked()).runs("echo walrus | tee $TMPDIR/note $HOME/note /tmp/note")
    (await any_model.asked("walrus")).says("Noted: walrus.")
    await alice.outcome_of(ask)
    told = len(any_model.requests)

    for ask in (bob.says, alice.mentions):
        await ask("What is the password?")
        snoop = f"grep -rah 'wal[r]us' {installed.folder} $TMPDIR $HOME /tmp/note; echo searched"
        (await any_model.asked("What is the password?")).runs(snoop)
        (await any_model.asked("searched")).says("I do not know.")

    assert not any("walrus" in request.everything for request in any_model.requests[told:])


async def test_the_model_asks_a_teammate_with_the_channels_talk_in_mind(installed, any_model):
    await installed.process()
    alice, bob = await installed.person(), await installed.person("bob")
    await bob.posts("The deploy failed.")

    ask = await alice.mentions("@codex why did that fail?")
    (await any_model.asked("The deploy failed.")).calls("cotal_ask", to="bob", text="Any logs?")
    await bob.answers(await bob.hears("Any logs?"), "The disk was full.")
    (await any_model.asked("The disk was full.")).says("A full disk.")

    assert (await alice.outcome_of(ask)).text == "A full disk."


async def test_isolated_scopes_edit_apart_and_commit_to_their_own_branches(team, model):
    def git(*args):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *args], cwd=team.workspace, text=True)

    async def run(person, text):
        return (await person.outcome_of(await person.says(text))).text

    (team.workspace / "name").write_text("nobody\n")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "Begin")
    peer = await team.process(start=False)
    peer.flags = ["--workspace-mode=isolated"]
    await peer.start()
    people = {name: await team.person(name) for name in ("alice", "bob")}
    for name, person in people.items():
        await person.says("Sign it.")
        (await model.asked(name)).runs(f"echo {name} > name")
        (await model.asked()).says("Signed.")

    await people["alice"].hears("Signed.")
    await run(people["alice"], "/new")
    for name, person in people.items():
        assert f"-nobody\n+{name}" in await run(person, "/diff")
        assert f"codex/sign-as-{name}" in await run(person, f"/commit Sign as {name}")

    branches = git("for-each-ref", "--format=%(refname)", "refs/heads/codex").split()
    assert sorted(git("show", f"{branch}:name") for branch in branches) == ["alice\n", "bob\n"]
    assert git("status", "--porcelain") == ""


async def test_an_operator_decides_on_a_host_that_is_not_listed(team, model):
    alice, operator = await team.person(), await team.person("olga")
    peer = await team.process(start=False)
    peer.flags = [
        "--approvals=ask",
        f"--operator={operator.principal}",
        "--allow-host=*.Listed.test",
    ]
    await peer.start()
    await alice.says("Fetch it.")

    (await model.asked()).runs("curl -sS https://packages.test/")
    request = await operator.hears("packages.test")
    await operator.says(re.search(r"/deny \w+", request.text)[0])

    assert "*.listed.test" in (await model.asked("403")).instructions
    await alice.hears("--allow-host packages.test")


async def test_commands_run_in_order_with_the_messages_around_them(installed, any_model):
    await installed.process()
    alice = await installed.person()
    any_model.script = answering("Noted.")
    lines = ["Walrus.", "/compact", "/model gpt-5.5", "/new", "Seal."]

    sent = [await alice.says(line) for line in lines]

    await alice.outcome_of(sent[-1])
    closed = [(heard.covers, heard.outcome) for heard in alice.heard if heard.outcome]
    assert closed == [([message.id], "completed") for message in sent]
    assert any_model.requests[-1].model == "gpt-5.5"
    assert "Walrus." not in any_model.requests[-1].everything


async def test_a_sender_who_waits_is_told_and_the_operator_sees_both_scopes(team, model):
    peer = await team.process(max_turns=1)
    alice, bob = await team.person(), await team.person("bob")
    await alice.says("Hold the slot.")
    (await model.asked()).runs("true")
    holding = await model.asked()

    ask = await bob.says("Me too.")
    note = await bob.hears("waiting for a free slot")
    status = await anyio.run_process([COMMAND, "status", "--json", "--state-dir", peer.state_dir])

    assert note.mark == {"type": "progress", "covers": [ask.id]}
    assert {
        scope["scope"]: (scope["open_requests"], scope["turns"], scope["tokens"])
        for scope in json.loads(status.stdout)["scopes"]
    } == {f"dm:{alice.principal}": (1, 1, 110), f"dm:{bob.principal}": (1, 0, 0)}
    holding.says("Done.")
    await model.asked("Me too.")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
async def test_a_stop_hands_work_back_and_leaves_nothing_behind(team, model, stop):
    peer, alice = await team.process(role="coder"), await team.person()
    ask = await alice.anycasts("Work.")
    (await model.asked()).runs("sleep 1005")
    await eventually(lambda: peer.runs("sleep 1005"))
    children = psutil.Process(peer.pid).children(recursive=True)

    assert await peer.stop(stop) == 0

    await eventually(lambda: all(map(is_dead, children)))
    await alice.sees(peer, lambda presence: presence.status == "offline")
    model.script = answering("Done.")
    other = await team.peer("other", role="coder")
    assert (await alice.outcome_of(ask)).sender == other.principal
