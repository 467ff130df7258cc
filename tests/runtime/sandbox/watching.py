"""Seeing a sandbox's processes from outside, and commands that may not live to finish."""

from contextlib import suppress

import psutil

from tests.support.waiting import eventually

TAKE_OVER = 'exec 3>"/proc/$PPID/fd/1"'
"""A command's parent is the executor. After this, descriptor 3 speaks in its name."""


def alive(processes):
    def running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if running(process)]


def descendants():
    """Leaves out the process that runs every scope's scripts, which belongs to no sandbox."""
    processes = alive(psutil.Process().children(recursive=True))
    return set(processes) - set(named("codex-code-mode-host", processes))


def named(name, processes):
    def is_so_named(process):
        with suppress(psutil.NoSuchProcess):
            return process.name() == name

    return [process for process in alive(processes) if is_so_named(process)]


async def leave_running(talk):
    """Start a sandbox with two sleepers, one in a session of its own. Returns its processes."""
    before = descendants()
    (await talk.ask()).runs("setsid sleep 600 & exec sleep 600", yield_time_ms=250)
    await talk.finish(await talk.model.asked())
    await eventually(lambda: len(named("sleep", descendants() - before)) == 2)
    return descendants() - before


async def attempt(talk, command):
    """Run a command in a turn of its own, and return what the model hears, however it ends."""
    (await talk.ask()).runs(command)
    return (await talk.finish(await talk.model.asked())).tool_output


async def works(talk):
    return "is-42" in await attempt(talk, "echo is-$((6 * 7))")


async def told(talk, text):
    await eventually(lambda: any(text in each for each in talk.minder.told), f"a notice of {text}")
