"""The checks at start, and `diagnose`, which reports them one by one."""

import re

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime import diagnose
from connector_codex.runtime.config import home
from connector_codex.runtime.sandbox import apparmor, bubblewrap
from connector_codex.runtime.sandbox.plan import Mount
from connector_codex.runtime.sandbox.policy import Policy
from tests.runtime.test_hooks import hooks_file
from tests.support.machine import names_in, program, put

NO_NAMESPACES = 'echo "bwrap: No permissions to create a new namespace" >&2; exit 1'


def outcomes(checks):
    assert all(check.ok or check.remedy for check in checks)
    return {check.name: check.ok for check in checks}


async def refused(machine, complaint):
    with pytest.raises(SetupError, match=complaint):
        await machine.run()
    [failed] = [check for check in await diagnose(machine.settings()) if not check.ok]
    assert failed.name == "sandbox"
    assert re.search(complaint, failed.detail)
    assert failed.remedy
    assert not machine.model.requests


async def test_a_launcher_that_fails_stops_the_start_with_its_own_words(machine, monkeypatch):
    broken = program(machine.folder / "bwrap", NO_NAMESPACES)
    monkeypatch.setattr(bubblewrap, "_find_bubblewrap", lambda _: broken)
    await refused(machine, "does not start: .*No permissions")


@pytest.mark.parametrize("restricted", ["0", "1"])
async def test_apparmors_refusal_comes_with_the_steps_that_lift_it(
    machine, monkeypatch, restricted
):
    words = "bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted"
    broken = program(machine.folder / "bwrap", f"echo {words} >&2; exit 1")
    monkeypatch.setattr(bubblewrap, "_find_bubblewrap", lambda _: broken)
    monkeypatch.setattr(apparmor, "RESTRICTION", put(machine.folder / "sysctl", f"{restricted}\n"))

    with pytest.raises(SetupError, match=words) as refusal:
        await machine.run()
    [failed] = [check for check in await diagnose(machine.settings()) if not check.ok]

    assert failed.remedy == refusal.value.remedy
    assert ("apparmor_parser -r" in failed.remedy) is (restricted == "1")


@pytest.mark.parametrize("granted", ["read", "write"])
async def test_a_sandbox_that_shows_the_canary_stops_the_start(machine, monkeypatch, granted):
    machine.state.mkdir(parents=True)
    leak = Mount(machine.state, machine.state, granted)
    monkeypatch.setattr(Policy, "host_mounts", lambda _: [leak])
    await refused(machine, "lets commands reach the state folder")


async def test_a_codex_that_keeps_its_local_environment_stops_the_start(machine, monkeypatch):
    monkeypatch.setattr(home, "_NO_LOCAL_ENVIRONMENT", {"include_local": True})
    await refused(machine, "can run commands outside the sandbox")


async def test_a_sound_set_up_passes_with_no_model_call_and_no_trace(machine):
    hooks = hooks_file(machine.home / "hooks.json", Stop="true")
    checks = await diagnose(machine.settings(hooks=hooks))
    names = [
        "codex",
        "version",
        "login",
        "workspace",
        "senders get",
        "withheld",
        "sandbox",
        "hooks",
    ]
    assert outcomes(checks) == dict.fromkeys(names, True)
    assert not machine.model.requests
    assert not machine.state.exists()
    assert names_in(machine.workspace) == []


async def test_a_running_peer_is_not_disturbed(machine):
    async with machine.running() as peer:
        checks = await diagnose(machine.settings(stand_in_url="http://127.0.0.1:1/v1"))
        assert all(outcomes(checks).values())
        await (await peer.open()).chat()


async def test_one_failing_check_does_not_hide_the_others(machine):
    hooks = hooks_file(machine.home / "hooks.json", Stopp="true")
    checks = await diagnose(machine.settings(codex_home=machine.home / "unused", hooks=hooks))
    assert [name for name, ok in outcomes(checks).items() if not ok] == ["login", "hooks"]
    checks = await diagnose(machine.settings(codex_bin=machine.home, workspace=machine.home))
    assert outcomes(checks) == {"codex": False, "login": True, "workspace": False}


@pytest.mark.parametrize(
    ("before", "after", "setting"),
    [
        ('model_verbosity = "loud"', "", "model_verbosity: unknown variant `loud`"),
        ("", 'http_headers = "Bearer CANARY"', "model_providers.scripted.http_headers: invalid"),
    ],
)
async def test_a_bad_setting_is_named_with_the_operators_file(machine, before, after, setting):
    config = machine.profile / "config.toml"
    put(config, f"{before}\n{config.read_text()}\n{after}")
    [failed] = [check for check in await diagnose(machine.settings()) if not check.ok]
    assert (failed.name, failed.remedy) == ("profile", f"Mend it in {config}.")
    assert setting in failed.detail
    assert "config.toml" not in failed.detail
    assert "CANARY" not in failed.detail


async def test_what_does_not_carry_over_is_listed_by_name(machine):
    config = machine.profile / "config.toml"
    more = (
        'sandbox_mode = "read-only"\nmcp_servers.docs.url = "CANARY"\nfeatures.fast_mode = true\n'
    )
    put(config, more + config.read_text())
    put(machine.profile / "AGENTS.md", "CANARY")
    put(machine.profile / ".env", "DEPLOY_TOKEN=CANARY\n\nCANARY and more")
    checks = await diagnose(machine.settings())
    assert [check.detail for check in checks if check.name == "left out"] == [
        f"{config}: mcp_servers.docs, sandbox_mode (use --workspace-mode)",
        f"{machine.profile}/.env: DEPLOY_TOKEN, line 3 (not NAME=VALUE)",
        f"{machine.profile}: AGENTS.md (your private instructions; use --agent-file)",
    ]
    assert all(outcomes(checks).values())
    async with machine.running() as peer:
        assert "CANARY" not in (await (await peer.open()).chat()).everything


@pytest.mark.parametrize(
    ("effort", "provider", "remedy"),
    [
        ("xhigh", "openai", None),
        ("hihg", "scripted", "'high'."),
        ("High", "openai", "'high'."),
        ("adaptive", "scripted", None),
        ("adaptive", "openai", "one of none, minimal, low"),
    ],
)
async def test_a_mistyped_effort_is_caught(machine, effort, provider, remedy):
    # With no usable workspace, doctor starts no Codex.
    machine.use(workspace=machine.home, effort=effort, options=(f"model_provider={provider}",))
    [check] = [check for check in await diagnose(machine.settings()) if check.name == "effort"]
    assert check.ok if remedy is None else remedy in check.remedy
