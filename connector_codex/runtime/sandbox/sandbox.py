"""One scope's sandbox over time: started by a command, kept within its limits, and stopped."""

import math
import os
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import anyio
import psutil
import structlog

from connector_codex.app_server import Json
from connector_codex.errors import SetupError
from connector_codex.runtime.sandbox import executor, limits, proxy
from connector_codex.runtime.sandbox.bridge import ExecConnection
from connector_codex.runtime.sandbox.executor import Executor
from connector_codex.runtime.sandbox.plan import Launcher, Plan
from connector_codex.runtime.sandbox.pool import SandboxPool
from connector_codex.settings import CodexSettings, spell_size
from connector_codex.system.disk import NoSpace, spare_space, wait_for_space
from connector_codex.system.processes import descendants_of
from connector_codex.system.tasks import Signal, background

log = structlog.get_logger()

TICK = 0.2
"""Seconds between looks at a sandbox that has something running."""
CALL_BACK = 1
"""Seconds within which a living Codex calls again when we have closed its line."""

_SURVIVE_A_FULL_FILE = ("/bin/sh", "-c", 'trap "" XFSZ; exec "$@"', "sh")
"""A write past the limit then fails with a message. The signal would kill without one."""

_DISK_FULL = (
    "This conversation has filled its disk space ({why}), so its commands were stopped. They "
    "can now only read and delete. Once there is room, writing works from the next message on."
)
_NO_SPACE = (
    "The peer's disk has no room for this conversation's copy of the project. The work goes on "
    "once the operator has freed some."
)
_EVICTED = (
    "What this conversation had left running was stopped, to make room for other conversations. "
    "Its files are as they were."
)


class TurnHooks(Protocol):
    """Whoever speaks for the scope's people."""

    async def may_reach(self, host: str) -> bool:
        """Asked about a host that `--allow-host` does not name."""

    async def may_use(self, server: str, tool: str, arguments: Json) -> bool:
        """Asked about each call of an MCP tool that writes and is not approved by name."""

    def tell(self, text: str) -> None:
        """Something has happened that the people and the model should know of."""

    def waiting(self, reason: str) -> AbstractAsyncContextManager[None]:
        """The turn can do nothing until the block ends."""


@dataclass(frozen=True)
class SandboxSpec:
    plan: Plan
    folders: Sequence[Path]
    """Those whose size counts against the scope. The first exists."""
    free_of_charge: int
    """Bytes of them that the scope did not add."""


class SpecProvider(Protocol):
    async def provide(self) -> SandboxSpec:
        """Make what the sandbox needs. That may take minutes."""


@dataclass(frozen=True)
class _Running:
    executor: Executor
    at_rest: int
    """The number of processes that it has with no command running."""
    disk: limits.DiskMeter


class Sandbox:
    def __init__(
        self,
        scope: str,
        provider: SpecProvider,
        hooks: TurnHooks,
        *,
        greeting: Json,
        launcher: Launcher,
        pool: SandboxPool,
        settings: CodexSettings,
    ) -> None:
        self.greeting = greeting
        self.in_turn = False
        self.has_worked = False
        """Whether the turn has used the sandbox."""
        self.last_used = 0.0
        self.disk_full = False
        """Whether it was started with no room to write, so that it can only clear up."""
        self._scope = scope
        self._provider = provider
        self.hooks = hooks
        self._launcher = launcher
        self._pool = pool
        self._settings = settings
        self._lines: set[anyio.CancelScope] = set()
        self._working: set[anyio.CancelScope] = set()
        self._hang_ups = 0
        self._changes = Signal()
        self._serving = anyio.Lock(fast_acquire=True)
        self._is_closed = False
        self._sandbox: _Running | None = None
        self._stirred_at = 0.0
        """When the sandbox last showed a sign of life."""
        self._told_of_disk = False
        """In this turn."""

    @property
    def is_busy(self) -> bool:
        """Whether any process of a sender's is left in it."""
        sandbox = self._sandbox
        return sandbox is not None and len(descendants_of(sandbox.executor.pid)) > sandbox.at_rest

    async def stop(self) -> None:
        """End every process, and any copy that is being made. The next command starts it again."""
        # Codex calls back to resume each session, and fails any command until it has been refused.
        settled = self._hang_ups + 2 * len(self._working)
        await self._end(self._working)
        with anyio.move_on_after(CALL_BACK):
            await self._changes.until(lambda: self._hang_ups >= settled)

    async def evict(self) -> None:
        if self.is_busy and not any(scope.cancel_called for scope in self._working):
            self.hooks.tell(_EVICTED)
        await self.stop()

    async def close(self) -> None:
        """For good: Codex calls again, but starts nothing."""
        self._is_closed = True
        await self._end(self._lines)

    def begin_turn(self) -> None:
        self.in_turn = True
        self._told_of_disk = False

    def release(self) -> None:
        self.in_turn = False
        self._pool.changes.fire()

    async def end_turn(self) -> bool:
        """Whether the turn used the sandbox."""
        has_worked, self.has_worked = self.has_worked, False
        self.release()
        if has_worked and self._sandbox and await self._has_overrun(self._sandbox.disk):
            await self.stop()
        return has_worked

    async def attend(self, line: ExecConnection) -> None:
        with anyio.CancelScope() as scope:
            self._lines.add(scope)
            try:
                async for first in line.requests:
                    if self._is_closed:
                        await line.refuse(first[1], "This conversation's sandbox is closed.")
                        continue
                    for earlier in self._working:  # That of a thread which this one replaces.
                        earlier.cancel()
                    self._working.add(scope)
                    async with self._serving:
                        if await self._serve(line, first):
                            return
                    self._working.remove(scope)
            finally:
                self._lines.remove(scope)
                self._working.discard(scope)
                self._hang_ups += 1
                self._changes.fire()

    async def _end(self, lines: set[anyio.CancelScope]) -> None:
        ending = {*lines}
        for scope in ending:
            scope.cancel()
        with anyio.CancelScope(shield=True):
            await self._changes.until(lambda: not ending & self._lines)

    async def _serve(self, line: ExecConnection, first: tuple[str, Json]) -> bool:
        """Run a sandbox until it dies or passes a limit. False if it did not start."""
        self.last_used = anyio.current_time()
        async with AsyncExitStack() as stack:
            try:
                sandbox = await self._start(stack)
            except (SetupError, OSError, psutil.Error) as error:
                await self._refuse(line, first[1], error)
                return False
            async with background() as tasks:

                async def carry_in() -> None:
                    await self._pass_in(sandbox, first[0])
                    async for text, _ in line.requests:
                        await self._pass_in(sandbox, text)

                async def watch() -> None:
                    await self._watch(sandbox)
                    tasks.cancel_scope.cancel()

                tasks.start_soon(carry_in)
                tasks.start_soon(watch)
                while answer := await sandbox.executor.receive():
                    self._stir()
                    await line.pass_on(*answer)
                    await anyio.lowlevel.checkpoint()  # Else a flood would hold up other scopes.
                log.warning("sandbox.died", scope=self._scope)
        return True

    async def _pass_in(self, sandbox: _Running, text: str) -> None:
        if self.in_turn:
            self.has_worked = True
        self.last_used = anyio.current_time()
        self._stir()
        await sandbox.executor.send(text)

    async def _refuse(self, line: ExecConnection, request: Json, error: Exception) -> None:
        log.error("sandbox.not_started", scope=self._scope, cause=str(error))
        self.hooks.tell(f"No command can run here. {error}")
        await line.refuse(request, str(error))

    def _stir(self) -> None:
        self._stirred_at = anyio.current_time()
        self._changes.fire()

    async def _start(self, stack: AsyncExitStack) -> _Running:
        spec = await self._move_in(stack)
        stack.enter_context(limits.reserved_space(self._settings.state_dir))
        disk = await self._measure(spec)
        plan = replace(spec.plan, max_file=disk.largest_file)
        needs_proxy = self._launcher.has_own_loopback and not plan.network
        if needs_proxy:
            plan = replace(plan, env=proxy.VARIABLES | dict(plan.env))
        starting = executor.start(self._launcher, plan, before=_SURVIVE_A_FULL_FILE)
        running = await stack.enter_async_context(starting)
        helpers = running.helpers()
        _give_way(running.pid, helpers)
        if needs_proxy:
            listener = await proxy.listen_inside(helpers[-1].pid)
            tasks = await stack.enter_async_context(background())
            tasks.start_soon(proxy.serve, listener, self._allows, self._pool.tunnel_limit)
        self._sandbox = _Running(running, len(helpers), disk)
        stack.callback(setattr, self, "_sandbox", None)
        return self._sandbox

    async def _move_in(self, stack: AsyncExitStack) -> SandboxSpec:
        """A copy that does not fit is tried again once the disk has more room than it had."""
        state = self._settings.state_dir
        while True:
            had = max(0, spare_space(state))
            with suppress(NoSpace):
                async with AsyncExitStack() as attempt:
                    await attempt.enter_async_context(self._pool.slot(self))
                    spec = await self._provider.provide()
                    stack.push_async_exit(attempt.pop_all())
                    return spec
            self._report(_NO_SPACE)
            async with self.hooks.waiting("room on the peer's disk"):
                await wait_for_space(partial(spare_space, state), at_least=had + limits.SLACK)

    async def _measure(self, spec: SandboxSpec) -> limits.DiskMeter:
        def deleted_files() -> int:
            sandbox = self._sandbox
            return limits.deleted_files(sandbox.executor.pid, state) if sandbox else 0

        state = self._settings.state_dir
        disk = limits.DiskMeter(
            spec.folders,
            free_of_charge=spec.free_of_charge,
            limit=self._settings.max_disk,
            unnamed=deleted_files,
        )
        await disk.measure()
        self.disk_full = disk.is_full
        if self.disk_full:
            self._report_the_disk()
        return disk

    async def _allows(self, host: str) -> bool:
        if proxy.is_listed(host, self._settings.allow_hosts):
            return True
        return await self.hooks.may_reach(host)

    async def _watch(self, sandbox: _Running) -> None:
        """Return when a limit is passed. A sandbox with nothing running in it costs nothing."""
        disk = sandbox.disk
        look = partial(limits.load_of, sandbox.executor.pid, memory_limit=self._settings.max_memory)
        while True:
            stirred_at = self._stirred_at
            await anyio.sleep(TICK)
            load = await anyio.to_thread.run_sync(look)
            if excess := self._excess(load):
                self._report(f"This conversation's commands were stopped for {excess}.")
                return
            if load.processes > sandbox.at_rest:
                self._stir()
            is_stale = self._stirred_at > disk.measured_at
            due_in = disk.due_at - anyio.current_time() if is_stale else math.inf
            if await self._has_overrun(disk, is_due=due_in <= 0):
                return
            if stirred_at == self._stirred_at:
                await self._changes.wait(due_in)

    def _excess(self, load: limits.Load) -> str | None:
        if load.memory > (most := self._settings.max_memory):
            return f"using more than {spell_size(most)} of memory (--max-memory)"
        if load.tasks > limits.TOO_MANY_TASKS:
            return f"starting more than {limits.TOO_MANY_TASKS:,} processes and threads"
        return None

    async def _has_overrun(self, disk: limits.DiskMeter, *, is_due: bool = False) -> bool:
        if disk.might_be_overrun() or is_due:
            await disk.measure()
        if disk.is_overrun:
            self._report_the_disk()
        return disk.is_overrun

    def _report_the_disk(self) -> None:
        why = f"--max-disk is {spell_size(self._settings.max_disk)}"
        if spare_space(self._settings.state_dir) < limits.SLACK:
            why = "the peer's disk is nearly full"
        if not self._told_of_disk:
            self._told_of_disk = True
            self._report(_DISK_FULL.format(why=why))

    def _report(self, text: str) -> None:
        log.warning("sandbox.over_limit", scope=self._scope, notice=text)
        self.hooks.tell(text)


def _give_way(group: int, processes: Sequence[psutil.Process]) -> None:
    """Commands inherit this: they yield the processor to the peer, and are first to be killed."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PGRP, group, os.getpriority(os.PRIO_PROCESS, 0) + 5)
    for process in processes:
        with suppress(OSError):
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("500")
