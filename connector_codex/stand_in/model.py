"""A stand-in for the model, so that the mesh, Codex and its sandbox can be tried with no account.

It runs each line that starts with `!` as a shell command, through Codex, and echoes the rest.
Like a model it keeps no state: each request holds the history, which shows what is left to do.
"""

import re
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from itertools import takewhile

from aiohttp import web

from connector_codex.stand_in import responses
from connector_codex.stand_in.responses import Item, text_of

WAIT_MS = 5000
"""How long Codex waits on a command before it comes back to us, and so how long a steer waits."""

_REQUESTS = re.compile(r"^📨.*", re.MULTILINE | re.DOTALL)
_CONTEXT = re.compile(r"^[📚📨\[].*(?:\n  .*)*", re.MULTILINE)
_ENTRY = re.compile(r"^\[[^\]\n]*\] ?(?:@\S+[ \t]*)*(.*(?:\n  .*)*)", re.MULTILINE)


@dataclass(frozen=True)
class _CommandRun:
    output: str = ""
    session: int | None = None
    """Codex's id for the command, for as long as it is still running."""
    exit_code: int = 0


def serve() -> AbstractAsyncContextManager[str]:
    """Serve on loopback for as long as the block runs, and yield the provider's base URL."""

    async def handle(request: web.Request) -> web.Response:
        return responses.response(next_step((await request.json())["input"]))

    return responses.serve(handle)


def next_step(history: Sequence[Item]) -> Item:
    """Wait for the running command, or start the next one, or answer."""
    turn = list(takewhile(lambda item: not _ends_turn(item), reversed(history)))[::-1]
    prompts = [text_of(item) for item in turn if item.get("role") == "user"]
    lines = [line for prompt in prompts for line in _asked(prompt)] or _editor_lines(prompts)
    commands = [line[1:].strip() for line in lines if _is_command(line)]
    runs = _runs(turn)
    if runs and runs[-1].session is not None:
        wait = {"session_id": runs[-1].session, "yield_time_ms": WAIT_MS}
        return responses.function_call("write_stdin", wait)
    if len(runs) < len(commands):
        start = {"cmd": commands[len(runs)], "yield_time_ms": WAIT_MS}
        return responses.function_call("exec_command", start)
    said = "\n".join(line for line in lines if not _is_command(line)).strip()
    parts = [f"You said: {said}"] if said else []
    parts += map(_report, commands, runs)
    return responses.message("(stand-in model) " + ("\n\n".join(parts) or "Nothing to do."))


def _ends_turn(item: Item) -> bool:
    if item.get("role") in ("user", "developer"):
        return text_of(item).startswith("<turn_aborted>")
    return item.get("role") == "assistant"


def _asked(prompt: str) -> list[str]:
    """Return the lines that were addressed to the peer, and none of the context before them."""
    requests = _REQUESTS.search(prompt)
    entries = _ENTRY.findall(requests.group()) if requests else []
    return [line for entry in entries for line in entry.split("\n  ")]


def _editor_lines(prompts: Sequence[str]) -> list[str]:
    """Return the lines of an editor's prompt, which has no header and comes last."""
    return _CONTEXT.sub("", "".join(prompts[-1:])).strip().splitlines()


def _is_command(line: str) -> bool:
    return line.startswith("!") and bool(line[1:].strip())


def _runs(turn: Sequence[Item]) -> list[_CommandRun]:
    runs: list[_CommandRun] = []
    for item in turn:
        if item.get("name") == "exec_command":
            runs.append(_CommandRun())
        elif item.get("type") == "function_call_output" and runs:
            latest = _parse_output(text_of(item))
            runs[-1] = replace(latest, output=runs[-1].output + latest.output)
    return runs


def _parse_output(text: str) -> _CommandRun:
    header, started, output = text.partition("\nOutput:\n")
    if not started:
        return _CommandRun(text)
    if running := re.search(r"running with session ID (\d+)", header):
        return _CommandRun(output, session=int(running[1]))
    exited = re.search(r"exited with code (-?\d+)", header)
    return _CommandRun(output, exit_code=int(exited[1]) if exited else 0)


def _report(command: str, run: _CommandRun) -> str:
    text = f"$ {command}\n{run.output}".rstrip()
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    outcome = f"Exit code {run.exit_code}:" if run.exit_code else "Ran:"
    return f"{outcome}\n\n{fence}\n{text}\n{fence}"
