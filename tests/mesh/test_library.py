"""`mesh` on its own, as another agent's author would use it."""

import re
import sys
from pathlib import Path

import anyio

import mesh
from tests.mesh.helpers import joined, receive, say, sees
from tests.support.editor import Dashboard, editor_on

PAGE = Path(__file__).parents[2] / "docs" / "library.md"
SHOUT, BE_DRIVEN = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


async def test_the_example_in_the_manual_answers_a_message(space):
    command = [sys.executable, "-c", SHOUT, str(mesh.Link(space.access))]
    async with joined(space, "ada") as ada, await anyio.open_process(command, stderr=None) as agent:
        try:
            await sees(ada, lambda roster: roster.peers())
            asked = await say(ada, mesh.Direct(ada.roster.resolve("shout")), "hello")
            answer = (await receive(ada.inbox())).message
        finally:
            agent.terminate()
    assert (answer.text, answer.reply_to) == ("HELLO", asked.id)


async def test_the_second_example_answers_an_editor(space):
    exec(BE_DRIVEN, names := {"mesh": mesh})
    async with (
        joined(space, "shout") as client,
        client.present(),
        editor_on(space) as editor,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(names["be_driven"], client)
        await editor.finds(space, client.principal)
        await editor.asks("hello")
        [run] = await Dashboard(space, client.principal).ended(1)
        tasks.cancel_scope.cancel()
    assert (run.messages, run.ending) == (["HELLO"], "success")


async def test_importing_it_loads_nothing_that_only_some_meshes_need():
    program = "import sys, mesh; print(*{'nkeys', 'connector_codex'} & set(sys.modules), end='')"
    assert (await anyio.run_process([sys.executable, "-c", program])).stdout == b""
