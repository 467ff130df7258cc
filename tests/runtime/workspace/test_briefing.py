"""What the model is told of its files, at the start and between turns."""

from itertools import product

from connector_codex.host.request import ScopeId
from connector_codex.host.scopes.prompt import scope_instructions
from connector_codex.runtime.workspace.briefing import FOLLOWED, briefing
from connector_codex.settings import WorkspaceMode
from tests.runtime.workspace.desk import Desk, commit, desk
from tests.support.machine import repository

BUDGET = 2000
"""Characters. This prose has more than four to a token, so that is under 500 tokens."""


async def test_the_briefing_is_short_in_every_mode(machine):
    for mode, kind in product(WorkspaceMode, ("dm", "channel", "seat")):
        host = scope_instructions(ScopeId(kind, "general"), "codex", "", turn_timeout=90)
        text = host + briefing(machine.settings(workspace_mode=mode, max_memory=2**29))
        assert len(text) <= BUDGET
        for fact in ("1.5 minutes", "512 MB of memory", "no network"):
            assert fact in text


async def test_the_model_hears_once_of_what_became_of_its_files(machine):
    repo = repository(machine.workspace)
    alice = await desk(machine, "true")
    instructions = await alice.workspace.instructions()
    commit(repo, {"app.py": "two\n"})
    assert await alice.turn("echo work >first") == FOLLOWED

    await alice.commit(branch="first")
    assert "branch codex/first" in await alice.turn("echo work >second")
    assert await alice.turn() == ""

    await alice.apply()
    alice = Desk(machine.prepare())  # As after a restart.
    assert "applied your work" in await alice.turn()
    assert "applied your work" not in await alice.turn()

    await alice.discard()
    assert "copy was deleted" in await alice.turn()
    assert await alice.turn() == ""
    assert await alice.workspace.instructions() == instructions
