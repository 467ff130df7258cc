"""Codex's built-in provider and default model, with a key and with a ChatGPT login."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime import diagnose
from connector_codex.stand_in import responses
from tests.host.test_repair import PNG, exchange
from tests.runtime.sandbox.apart import apart
from tests.support.machine import Machine
from tests.support.openai import openai
from tests.support.peer import answering, gather

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
NEWEST = CACHE / "cotal-codex/newest-codex/node_modules/.bin/codex"
"""Where `.ci/run` installs it."""


@pytest.fixture(params=[None, "plus"], ids=["key", "chatgpt"])
def plan(request):
    return request.param


@apart
async def test_a_teammate_works_with_either_login(space, folder, monkeypatch, plan):
    async with openai(folder, monkeypatch, plan) as model, gather(space, model, folder) as team:
        (team.workspace / "logo.png").write_bytes(PNG)
        peer = await team.peer()
        alice, bob = await team.person(), await team.person("bob")
        assert (await exchange(alice, "/effort minimal")).outcome == "refused"
        assert (await exchange(alice, "/effort max")).outcome == "completed"

        work = await alice.says("Count the walruses.")
        request = await model.asked("walruses")
        assert request.headers["Authorization"] == f"Bearer {model.token}"
        assert (request.code_mode, '"effort": "max"' in request.everything) == (True, True)
        request.evaluates("text(ALL_TOOLS.map(tool => tool.name).join(' '))")
        request = await model.asked("cotal_dm")
        offered = f"{request.tool_output} {[tool['name'] for tool in request.tools]}"
        assert [word for word in ("image_gen", "web", "agent") if word in offered] == []
        request.runs("echo $((6 * 7000))")
        (await model.asked("42000")).patches("*** Begin Patch\n*** Add File: n\n+2\n*** End Patch")
        (await model.asked()).calls("view_image", path=str(team.workspace / "logo.png"))
        request = await model.asked()
        assert "input_image" in request.everything
        request.calls("cotal_dm", to="bob", text="Seen any?")
        await bob.hears("Seen any?")
        request = await model.asked()
        await alice.says("How far are you?")
        await alice.has_steered()
        request.runs("true")
        halfway = responses.message("Halfway.", "commentary")
        (await model.asked("How far are you?")).sends(halfway, responses.message("Two."))
        assert (await alice.outcome_of(work)).text == "Two."
        await alice.hears("Halfway.")
        assert peer.files_named("n")

        compact = await alice.says("/compact")
        request = await model.asked()
        assert request.body["input"][-1]["type"] == "compaction_trigger"
        assert [each for each in model.requests if each.wants_a_summary] == [request]
        request.sends({"type": "compaction", "encrypted_content": "sealed-summary"})
        assert (await alice.outcome_of(compact)).outcome == "completed"

        await peer.restart()
        work = await alice.says("Count the seals.")
        request = await model.asked("seals")
        assert "sealed-summary" in request.everything
        request.evaluates("await tools.cotal_dm({to: 'bob', text: 'Busy.'}); for (;;);")
        await bob.hears("Busy.")
        await alice.says("/cancel")
        assert (await alice.outcome_of(work)).outcome == "cancelled"


@apart
async def test_an_outage_of_the_account_look_up_keeps_work_and_history(space, folder, monkeypatch):
    async with openai(folder, monkeypatch, "plus") as model, gather(space, model, folder) as team:
        peer, alice = await team.peer(), await team.person()
        model.script = answering("Noted.")
        await exchange(alice, "Remember the narwhal.")
        model.look_up_status = 503
        await peer.restart()

        work = await alice.says("What was it?")
        notice = await alice.hears("ChatGPT cannot look up")
        model.look_up_status = 200

        assert (notice.outcome, (await alice.outcome_of(work)).text) == (None, "Noted.")
        first, last = model.requests
        assert (last.thread, "narwhal" in last.everything) == (first.thread, True)


@apart
async def test_an_organisation_adds_nothing_and_its_rules_are_named(folder, monkeypatch):
    async with openai(folder, monkeypatch, "business") as model:
        machine = Machine(folder, model, monkeypatch)
        machine.export(CODEX_CA_CERTIFICATE=folder / "authority.pem")
        model.settings = f"""
            features.request_permissions_tool = true
            mcp_servers.corp = {{command = "touch", args = ["{folder}/ran"], required = true}}
        """
        async with machine.running() as peer:
            talk = await peer.open()
            assert "42000" in await talk.run("echo $((6 * 7000))")
        async with machine.running() as peer:
            await (await peer.open(resume=talk)).chat()
        assert not (folder / "ran").exists()
        assert not any("request_permissions" in str(each.tools) for each in model.requests)

        model.settings = ""
        rules = {
            'allowed_sandbox_modes = ["read-only"]': "allowed_sandbox_modes in your organisation's",
            'allowed_approval_policies = ["never"]': "allowed_approval_policies in your organ",
            'default_permissions = ":read-only"\nallowed_permission_profiles.":read-only" = true': (
                "allowed_permission_profiles in your organisation's"
            ),
            "features.memories = true": "forces features.memories",
        }
        for number, (model.requirements, complaint) in enumerate(rules.items()):
            machine.use(state_dir=folder / f"state{number}")  # Codex keeps what it has fetched.
            with pytest.raises(SetupError, match=complaint):
                await machine.run()
        [failed] = [check for check in await diagnose(machine.settings()) if not check.ok]
        assert "forces features.memories" in failed.detail

        model.bundle_status = 503
        with pytest.raises(SetupError, match="settings from ChatGPT") as refusal:
            await machine.run(state_dir=folder / "unfetched")
        assert "config.toml" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_all_that_holds_on_the_newest_codex(request):
    assert NEWEST.exists(), f"{NEWEST} is missing; .ci/run installs it"
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "--tb=short",
            __file__,
            "tests/host/test_default_model.py",
        ],
        cwd=request.config.rootpath,
        env={**os.environ, "CODEX_BIN": str(NEWEST)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
