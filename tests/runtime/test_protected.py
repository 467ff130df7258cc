"""Protected paths: no flag opens them to commands, and no unreviewed change reaches them."""

import hashlib
import json
import sys

import pytest

from connector_codex.errors import SetupError
from tests.runtime.test_hooks import hooks_file
from tests.support.machine import link, names_in, put, repository


def guarded(machine, paths, **changes):
    protected = machine.prepare(**changes).workspaces.usual.policy.protected
    return [path for path in paths if protected.why_guarded(machine.workspace, path)]


async def test_what_is_obeyed_run_or_secret_is_guarded_and_ordinary_work_is_not(machine):
    top = machine.workspace
    put(top / "ci/check.sh")
    link(machine.home / "bin/lint", put(top / "scripts/lint"))
    link(top / "current", "v2")
    machine.put_on_path(top / "missing/bin", machine.home / "bin")
    held = [
        *("AGENTS.md", "api/Agents.md", ".codex/config.toml", "sub/.git/config", ".gitmodules"),
        *("ci/check.sh", "ci/helper.sh", "absent/later.sh", "scripts/lint"),
        *("missing/bin/git", "missing", "peer.creds", "current", "v2/agent.md"),
    ]
    free = ["app.py", "scripts/other", "missing/notes", "v2/other.md", ".gitignore"]
    changes = {
        "hooks": hooks_file(machine.home / "hooks.json", Stop="sh ci/check.sh ./absent/later.sh"),
        "secrets": (top / "peer.creds",),
        "trusted": (top / "current/agent.md",),
    }
    assert guarded(machine, [*held, *free], **changes) == held


@pytest.mark.parametrize("layout", ["", "src/"])
async def test_on_the_peers_import_path_only_what_it_might_load_is_guarded(
    machine, monkeypatch, layout
):
    """An editable install puts a project there."""
    root = machine.workspace / layout
    loaded = ("sitecustomize", "winreg", "__pycache__", "shop.egg-info", "in_use", "lib")
    for name in (*loaded, "shop"):
        put(root / name / "__init__.py")
    monkeypatch.syspath_prepend(put(machine.folder / "later/lib.py").parent)
    monkeypatch.syspath_prepend(root)
    monkeypatch.setitem(sys.modules, "in_use", sys)
    held = [f"{layout}{name}/__init__.py" for name in (*loaded, "uvloop")]
    held.append(f"{layout}usercustomize.py")
    assert guarded(machine, [*held, f"{layout}shop/cart.py"]) == held


@pytest.mark.parametrize("kind", ["secrets", "trusted", "PATH", "sys.path", "hook", "workspace"])
async def test_a_writable_folder_that_holds_a_protected_path_is_refused(machine, monkeypatch, kind):
    out = put(machine.home / "out/file").parent
    inner, changes = out / "deep/missing", {}
    if kind == "PATH":
        machine.put_on_path(inner)
    elif kind == "sys.path":
        monkeypatch.syspath_prepend(inner)
    elif kind == "hook":
        changes["hooks"] = hooks_file(machine.home / "hooks.json", Stop=f"sh {inner}")
    elif kind == "workspace":
        changes["workspace"] = repository(inner)
    else:
        changes[kind] = (inner,)
    with pytest.raises(SetupError, match=f"{out} would open {inner},|holds the workspace"):
        machine.prepare(allow_write=(out,), **changes)


@pytest.mark.parametrize("setting", ["trusted", "secrets", "allow_read", "allow_write"])
async def test_a_link_that_a_sender_could_replace_is_refused(machine, setting):
    put(machine.folder / "elsewhere/inner/file")
    out = link(machine.home / "out/link", machine.folder / "elsewhere").parent
    changes = {"allow_write": (out,)}
    changes[setting] = (*changes.get(setting, ()), out / "link/inner")
    with pytest.raises(SetupError, match=r"a sender could replace the link .*/link\. Use the real"):
        machine.prepare(**changes)


async def test_a_secret_that_is_replaced_between_turns_is_hidden_in_the_next(machine):
    creds = put(machine.home / "keys/peer.creds")
    put(creds.with_name("public"), "readable")
    async with machine.running(secrets=(creds,), allow_read=(creds.parent,)) as peer:
        talk = await peer.open()
        await talk.run("true")
        put(creds.with_name("draft"), "CANARY").replace(creds)
        output = await talk.run(f"cat {creds.parent}/*")
    assert "readable" in output
    assert "CANARY" not in output


async def test_what_senders_planted_before_a_crash_of_0_2_0_is_moved_aside_once(machine):
    top = repository(machine.workspace, {"rules.md": "Use tabs.", "vendor/lib.py": ""})
    put(top / "vendor/.git")
    before = {".git": "", "vendor/.git": "", "bin": None, ".codex": None, "AGENTS.md": "rules.md"}
    note = machine.state / "guards" / hashlib.sha256(bytes(top)).hexdigest()[:16]
    put(note, json.dumps({str(top / path): was for path, was in before.items()}))
    for planted in ("bin/codex", "sub/.git/config", "AGENTS.md"):
        put(top / planted, "OBEY")

    machine.prepare()
    put(top / ".codex/config.toml")
    machine.prepare()

    aside = [str(path.relative_to(top)).rpartition(".")[0] for path in top.rglob("*.set-aside-*")]
    assert sorted(aside) == ["AGENTS.md", "bin", "sub/.git"]
    assert (top / "AGENTS.md").read_text() == "Use tabs."
    assert ".codex" in names_in(top)
