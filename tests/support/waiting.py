"""Waiting for state that announces no change, such as another program's."""

import inspect

import anyio
import psutil

PATIENCE = 30


async def eventually(look, what="the condition", patience=PATIENCE):
    """Look until the result is true, and return it. `look` may be async."""
    with anyio.move_on_after(patience):
        while True:
            result = look()
            if result := (await result if inspect.isawaitable(result) else result):
                return result
            await anyio.sleep(0.02)
    raise AssertionError(f"{what} never held")


async def suspend(process):
    """The signal takes a moment, in which the process's other threads run on."""
    process.suspend()
    await eventually(lambda: process.status() == psutil.STATUS_STOPPED, "the stop")
