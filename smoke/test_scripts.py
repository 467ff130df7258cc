"""`scripts/run` in a copy of the checkout. Tests reach no index, so pip is only counted."""

import shutil
import subprocess

import pytest

from tests.support.machine import program, put
from tests.support.peer import COMMAND
from tests.support.user import ROOT


@pytest.fixture
def venv(user):
    """The copy's environment, as an earlier run left it, with the command that is under test."""
    for name in ("scripts", "mesh", "connector_codex"):
        shutil.copytree(ROOT / name, user.workspace / name, ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, user.workspace)
    user.program = [user.workspace / "scripts/run"]
    checksum = subprocess.check_output(["cksum"], input=str(user.workspace), text=True).split()[0]
    venv = user.home / f".cache/cotal-codex/venv-{checksum}"
    program(venv / "bin/python", f"echo install >> {venv}/installs")
    (venv / "bin/cotal-codex").symlink_to(COMMAND)
    (venv / "installed").write_text("other sources")
    return venv


async def test_the_readmes_line_is_answered_and_no_sender_can_change_the_next_run(user, venv):
    guarded = ["scripts/run", "scripts/setup.sh", "pyproject.toml", "mesh/client.py"]
    lines = f"!echo $((6 * 7000))\n!echo planted | tee -a notes {' '.join(guarded)}\n"

    result = await user.runs("--workspace-mode=shared", input=lines)

    assert (result.code, "42000" in result.out) == (0, True), result.err
    changed = [n for n in ["notes", *guarded] if "planted\n" in (user.workspace / n).read_text()]
    assert changed == ["notes"]


async def test_it_installs_again_only_when_the_sources_have_changed(user, venv):
    async def installs():
        assert (await user.runs("extension-path")).code == 0
        return (venv / "installs").read_text().count("install")

    assert [await installs(), await installs()] == [1, 1]
    (user.workspace / "mesh/new.py").touch()
    assert await installs() == 2


async def test_it_runs_through_a_link_and_tells_its_version(user, venv):
    link = user.home / "codex-chat"
    link.symlink_to(user.workspace / "scripts/run")
    assert (await user.runs("--version", program=[link])).out.startswith("cotal-codex ")


@pytest.mark.parametrize("restricted", ["0", "1"])
def test_it_installs_bubblewrap_under_apparmor_and_changes_no_setting(folder, restricted):
    tools, log = folder / "bin", put(folder / "log")
    program(tools / "sysctl", f'[ "$1" = -n ] && echo {restricted} || echo sysctl >>{log}')
    # The machine's own bubblewrap is hidden, and its package manager is only recorded.
    script = f"""
        . {ROOT}/scripts/setup.sh
        command() {{ [ "$2" != bwrap ]; }}
        system_install() {{ echo "$1" >>{log}; }}
        install_project() {{ :; }}
        set_up codex
    """

    subprocess.run(
        ["bash", "-euc", script], env={"PATH": f"{tools}:/usr/bin:/bin", "HOME": folder}, check=True
    )

    assert log.read_text().split() == {"0": [], "1": ["bubblewrap"]}[restricted]
