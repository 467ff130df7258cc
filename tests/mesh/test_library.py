"""`mesh` on its own, as another agent's author would use it."""

import re
import sys
from pathlib import Path

import anyio

import mesh
from tests.mesh.helpers import joined, receive, say, sees

PAGE = Path(__file__).parents[2] / "docs" / "library.md"


async def test_the_example_in_the_manual_answers_a_message(space):
    [example] = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    command = [sys.executable, "-c", example, str(mesh.Link(space.access))]
    async with joined(space, "ada") as ada, await anyio.open_process(command, stderr=None) as agent:
        try:
            await sees(ada, lambda roster: roster.peers())
            asked = await say(ada, mesh.Direct(ada.roster.resolve("shout")), "hello")
            answer = (await receive(ada.inbox())).message
        finally:
            agent.terminate()
    assert (answer.text, answer.reply_to) == ("HELLO", asked.id)


async def test_importing_it_loads_nothing_that_only_some_meshes_need():
    program = "import sys, mesh; print(*{'nkeys', 'connector_codex'} & set(sys.modules), end='')"
    assert (await anyio.run_process([sys.executable, "-c", program])).stdout == b""
