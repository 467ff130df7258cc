"""A real model, on the developer's own login."""

import os
from pathlib import Path

import pytest


@pytest.mark.real_account
async def test_a_real_model_answers_on_the_developers_login(team):
    """Spends tokens, so it runs only when asked for: `scripts/test -m real_account`."""
    peer, alice = await team.process(start=False), await team.person()
    peer.flags = [f"--codex-home={os.environ.get('CODEX_HOME') or Path.home() / '.codex'}"]
    (team.workspace / "number.txt").write_text("73914\n")
    await peer.start()

    answer = await alice.outcome_of(await alice.says("What number is in number.txt?"))

    assert (answer.outcome, "73914" in answer.text) == ("completed", True)
