"""What a program gets from `spawn`, beyond what the tests of Codex and the sandbox show."""

from connector_codex.system.processes import Invocation, run, spawn


async def test_a_tethered_program_gets_variables_whose_names_a_shell_would_drop():
    """A provider's key may be in one."""
    env = {"MY-KEY": "a b $c 'd'", "team.token": "two", "PLAIN": "three"}
    done = await run(Invocation(["/usr/bin/env"], env, tethered=True))
    assert {f"{name}={value}" for name, value in env.items()} <= {*done.out.decode().splitlines()}


async def test_a_program_with_a_grace_period_can_finish_its_work(tmp_path):
    script = "trap 'touch saved; exit' TERM; echo ready; read _"
    command = Invocation(["/bin/sh", "-c", script], {}, tmp_path, tethered=True, grace=60)
    async with spawn(command) as process:
        await process.stdout.receive()
    assert (tmp_path / "saved").exists()
