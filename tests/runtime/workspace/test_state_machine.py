"""Whatever the model, the operator and a reviewer do, what goes home is exactly the work.

`world.py` plays seeded rounds on real git, and `oracle.py` says what must come of them.
`remote_world.py` plays a quarter of the runs with `--remote`, and adds its faults. For a
long run, set WORKSPACE_RUNS to a number of runs, and WORKSPACE_SEED to have other ones.
"""

import os
from collections import Counter
from itertools import count

import anyio
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.runtime.workspace.remote_world import RemoteWorld
from tests.runtime.workspace.test_interruption import Cutter
from tests.runtime.workspace.world import World
from tests.support.machine import Machine

pytestmark = pytest.mark.slow

RUNS = int(os.environ.get("WORKSPACE_RUNS", "4"))
ROUNDS = 14


@pytest.mark.timeout(120 * RUNS)
@pytest.mark.parametrize(
    ("world", "runs"), [(World, RUNS - RUNS // 4), (RemoteWorld, RUNS // 4 or 1)]
)
async def test_what_goes_home_is_exactly_the_work(folder, model, monkeypatch, world, runs):
    cutter, tally, numbers = Cutter(monkeypatch), Counter(), count()
    passed = set()

    @seed(int(os.environ.get("WORKSPACE_SEED", "0")))
    class Rounds(RuleBasedStateMachine):
        # Hypothesis draws only the seed. Given a rule for each step, it starts with the simplest
        # runs and turns rules off at random, which is thrifty only where a step takes no time.
        @initialize(seed=st.integers(0, 2**32))
        def begin(self, seed):
            # It often draws one again, to vary what follows. Here that would only repeat a run.
            self.seed = next(each for each in count(seed) if each not in passed)
            print(f"Seed {self.seed}")
            machine = Machine(folder / str(next(numbers)), model, monkeypatch)
            self.world = world(machine, cutter, tally, self.seed)

        @rule()
        def play(self):
            passed.discard(self.seed)
            anyio.from_thread.run(self.world.play)
            passed.add(self.seed)

    how = settings(
        max_examples=runs,
        stateful_step_count=ROUNDS,
        phases=[Phase.generate],  # Shrinking would take hours.
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    await anyio.to_thread.run_sync(lambda: run_state_machine_as_test(Rounds, settings=how))
    print(sorted(tally.items(), key=str))
    for command in ("commit", "apply", "sync") if world is World else ["commit"]:
        assert tally[command, "done"] > tally[command, "refused"]
