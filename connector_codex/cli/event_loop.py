"""Running a command's coroutine until it ends or is told to stop."""

import gc
from collections.abc import Awaitable, Callable

import anyio

from connector_codex.cli.exits import ExitCode, stop_signals


def run_until_stopped(
    work: Callable[[], Awaitable[ExitCode | None]], stopped: ExitCode = ExitCode.INTERRUPTED
) -> ExitCode:
    """Run `work` and return its exit code, or `stopped` if a signal cancelled it."""

    async def supervise() -> ExitCode:
        code = stopped
        # The receiver outlives the work, so that a second signal cannot cut its clean-up short.
        with anyio.open_signal_receiver(*stop_signals()) as signals:
            async with anyio.create_task_group() as tasks:

                async def stop_on_signal() -> None:
                    await anext(signals)
                    tasks.cancel_scope.cancel()

                tasks.start_soon(stop_on_signal)
                code = await work() or ExitCode.DONE
                tasks.cancel_scope.cancel()
        return code

    gc.freeze()  # So that what has been imported is never searched for cycles.
    gc.enable()
    return anyio.run(supervise)
