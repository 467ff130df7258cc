"""A private, writable view of a shared folder."""

from connector_codex.runtime.sandbox.overlay import MountNamespace, Overlay, why_no_overlays
from connector_codex.system.processes import Invocation, run
from tests.support.machine import names_in, put


def overlay_in(folder):
    put(folder / "lower, with: marks/old", "old")
    (folder / "upper").mkdir()
    return Overlay(folder / "lower, with: marks", folder / "upper", folder / "work")


async def test_a_namespace_has_its_own_overlays_and_those_that_it_was_made_inside(folder):
    first, second = overlay_in(folder / "first"), overlay_in(folder / "second")
    outer = await MountNamespace.create([first])
    inner = await MountNamespace.create([second], inside=outer)
    script = 'for each; do mv "$each/old" "$each/new"; done'
    argv = [*inner.entry, "/bin/sh", "-ec", script, "sh", first.upper, second.upper]
    assert (await run(Invocation(argv, {}))).code == 0
    assert names_in(outer.view_of(first.upper)) == names_in(inner.view_of(second.upper)) == ["new"]
    assert names_in(first.lower) == names_in(second.lower) == ["old"]
    inner.close()
    outer.close()


async def test_a_trial_says_whether_overlays_work_and_leaves_nothing(folder, monkeypatch):
    assert await why_no_overlays(folder) is None
    monkeypatch.setattr("connector_codex.runtime.sandbox.overlay._MOUNT", "echo denied >&2; false")
    assert await why_no_overlays(folder) == "Cannot mount an overlay: denied"
    monkeypatch.setattr("connector_codex.runtime.sandbox.overlay._MOUNT", "echo mounted; read -r _")
    assert await why_no_overlays(folder)
    assert names_in(folder) == []
