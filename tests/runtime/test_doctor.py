"""The checks at start, and `diagnose`, which reports them one by one."""

import sys

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime import diagnose
from tests.runtime.test_hooks import hooks_file
from tests.support.machine import names_in, program, put

FEATURES = "bubblewrap 0.11.0 --argv0 --perms --as-pid-1 --ro-bind-fd"
HELP = f'case "$1" in --help|--version) echo {FEATURES}; exit;; esac'
NO_NAMESPACES = f'{HELP}\necho "bwrap: No permissions to create a new namespace" >&2; exit 1'
NO_CONFINEMENT = f'{HELP}\nuntil [ "$1" = sh ] || [ $# = 0 ]; do shift; done; exec "$@"'

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap is Linux's sandbox")


def outcomes(checks):
    assert all(check.ok or check.remedy for check in checks)
    return {check.name: check.ok for check in checks}


def replace_bubblewrap(machine, script):
    machine.put_on_path(program(machine.folder / "bin/bwrap", script).parent)


@linux_only
@pytest.mark.parametrize(
    ("script", "complaint"),
    [(NO_NAMESPACES, "does not start: .*No permissions"), (NO_CONFINEMENT, "lets commands reach")],
    ids=["broken", "leaky"],
)
async def test_codex_is_not_handed_over_with_a_sandbox_that_does_not_work(
    machine, script, complaint
):
    replace_bubblewrap(machine, script)
    with pytest.raises(SetupError, match=complaint):
        await machine.run()
    assert outcomes(await diagnose(machine.settings()))["sandbox"] is False


async def test_a_sound_set_up_passes_with_no_model_call_and_no_trace(machine):
    hooks = hooks_file(machine.home / "hooks.json", Stop="true")
    checks = await diagnose(machine.settings(hooks=hooks))
    names = ["codex", "version", "login", "workspace", "sandbox", "hooks"]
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
