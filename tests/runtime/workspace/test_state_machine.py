"""Whatever the model, the operator and a reviewer do, what goes home is exactly the work.

Hypothesis draws the rounds, `world.py` plays them on real git, and `oracle.py` judges them. For a
long run, set WORKSPACE_RUNS to a number of runs, and WORKSPACE_SEED to have other ones.
"""

import os
from collections import Counter
from itertools import count

import anyio
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from tests.runtime.workspace.test_interruption import Cutter
from tests.runtime.workspace.world import COMMANDS, MODEL, TEAM, World
from tests.support.machine import Machine

RUNS = int(os.environ.get("WORKSPACE_RUNS", "4"))
ROUNDS = 12


@pytest.mark.timeout(45 * RUNS)
async def test_what_goes_home_is_exactly_the_work(folder, model, monkeypatch):
    cutter, tally, numbers = Cutter(monkeypatch), Counter(), count()

    @seed(int(os.environ.get("WORKSPACE_SEED", "0")))
    class Rounds(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            machine = Machine(folder / str(next(numbers)), model, monkeypatch)
            self.world = World(machine, cutter, tally)

        # It is one rule, because Hypothesis turns rules off at random, and a run that has no edits
        # or no commands would cost seconds and check nothing.
        @rule(
            who=st.sampled_from(["alice", "alice", "alice", "bob"]),
            model=st.sampled_from([*MODEL, None, None, None, None]),
            team=st.lists(st.sampled_from(TEAM), max_size=3),
            command=st.sampled_from(COMMANDS),
            cut=st.sampled_from([*[0] * 20, 1, 2, 3, 4, 5, 6]),
            dice=st.integers(0, 255),
        )
        def play(self, who, model, team, command, cut, dice):
            anyio.from_thread.run(self.world.play, who, model, team, command, cut, dice)

    how = settings(
        max_examples=RUNS,
        stateful_step_count=ROUNDS,
        phases=[Phase.generate],  # Shrinking would take hours.
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    await anyio.to_thread.run_sync(lambda: run_state_machine_as_test(Rounds, settings=how))
    print(sorted(tally.items(), key=str))
    for command in ("commit", "apply", "sync"):
        assert tally[command, "done"] > tally[command, "refused"]
