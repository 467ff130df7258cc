"""One scope's sandbox over time: started by a command, kept within its limits, and stopped.

A `Sandbox` lasts as long as its scope is loaded, but its processes run only on demand. Codex keeps
a connection to it through the bridge. The first request that needs a real executor makes that
connection the *working* one, which then owns all that runs:

    request ──▶ take a slot in the pool ──▶ have the copy made ──▶ start the executor ──▶ relay

Closing the working connection unwinds all of that, and it is the only way to stop: a cancel, a
passed limit, an eviction and the executor's death all end there. Codex then fails the command that
was running and reconnects by itself, and its next request starts the sandbox again.
"""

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
from anyio.to_thread import run_sync

from connector_codex.app_server import Json
from connector_codex.destinations import Destination
from connector_codex.errors import SetupError
from connector_codex.runtime.sandbox import executor, limits, proxy
from connector_codex.runtime.sandbox.bridge import ExecConnection
from connector_codex.runtime.sandbox.executor import Executor
from connector_codex.runtime.sandbox.plan import Launcher, Plan
from connector_codex.runtime.sandbox.pool import SandboxPool
from connector_codex.runtime.sandbox.processes import Load, Processes, root_of
from connector_codex.settings import CodexSettings, spell_size
from connector_codex.system.disk import NoSpace, spare_space, wait_for_space
from connector_codex.system.tasks import Signal, background

log = structlog.get_logger()

TICK = 0.2
"""Seconds between looks at a sandbox whose commands are at work."""
SLOW_TICK = 2
"""The most seconds between looks at one whose commands all sleep, as a server does."""
RECONNECT_TIMEOUT = 1
"""Seconds within which a living Codex reconnects after we have closed its connection."""

_SURVIVE_A_FULL_FILE = ("/bin/sh", "-c", 'trap "" XFSZ; exec "$@"', "sh")
"""A write past the limit then fails with a message. The signal would kill without one."""

_DISK_FULL = (
    "This conversation has filled its disk space ({why}), so its commands were stopped. They "
    "can now only read and delete. Once there is room, writing works from the next message on."
)
_TOO_MANY_FILES = (
    "This conversation has more files than the peer's disk has inodes left, so its commands were "
    "stopped. They can delete files, but will be stopped again if they add many."
)
_MOST_MEMORY = (
    "This conversation's commands were stopped, because all conversations together passed {limit} "
    "of memory (--max-total-memory), and this one held the most."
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
    """What a sandbox or an MCP call may ask of a scope's people, or tell them."""

    async def may_reach(self, host: str) -> bool:
        """Decide whether a command may reach a host that `--allow-host` does not name."""

    async def may_use(self, server: str, tool: str, arguments: Json) -> bool:
        """Decide on one call of an MCP tool that writes and is not approved by name."""

    def tell(self, text: str) -> None:
        """Tell the people and the model of something that has happened."""

    def waiting(self, reason: str) -> AbstractAsyncContextManager[None]:
        """Mark a block during which the turn can do nothing but wait for `reason`."""


@dataclass(frozen=True)
class SandboxSpec:
    """All that is needed to start a scope's sandbox and to meter its disk."""

    plan: Plan
    folders: Sequence[Path]
    """The folders whose size counts against `--max-disk`. The first must exist."""
    free_of_charge: int
    """The bytes in those folders that the scope did not add, such as a fresh copy's."""


class SpecProvider(Protocol):
    async def provide(self) -> SandboxSpec:
        """Make the folders that the sandbox needs. Copying a project may take minutes."""


@dataclass(frozen=True)
class _Running:
    executor: Executor
    processes: Processes
    disk: limits.DiskMeter
    inodes: limits.InodeMeter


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
        """The `environmentInfo` that Codex is given, whether or not an executor is running."""
        self.in_turn = False
        self.has_worked = False
        """Whether the current turn has used the sandbox."""
        self.last_used = 0.0
        self.memory = 0
        """The bytes that its processes held at the last look, which may be overstated."""
        self.disk_full = False
        """Whether the sandbox started with no space to write, so that it can only clear up."""
        self._scope = scope
        self._provider = provider
        self.hooks = hooks
        self._launcher = launcher
        self._pool = pool
        self._settings = settings
        self._connections: set[anyio.CancelScope] = set()
        self._working: set[anyio.CancelScope] = set()
        self._closed_connections = 0
        self._changes = Signal()
        self._one_at_a_time = anyio.Lock(fast_acquire=True)
        self._is_closed = False
        self._running: _Running | None = None
        self._active_at = 0.0
        """When the sandbox last showed a sign of life."""
        self._told_of_disk = False
        """Whether the people have heard of the full disk in this turn."""
        self._has_old_views = False

    @property
    def is_busy(self) -> bool:
        """Whether any process of a sender's is left in the sandbox."""
        return self._running is not None and self._running.processes.is_busy()

    async def stop(self) -> None:
        """End every process, and any copy that is being made. The next command starts it again."""
        # Codex reconnects to resume each session, and fails any command until we have refused
        # that. So each working connection ends twice: once now, and once after the refusal.
        settled = self._closed_connections + 2 * len(self._working)
        await self._close_connections(self._working)
        with anyio.move_on_after(RECONNECT_TIMEOUT):
            await self._changes.until(lambda: self._closed_connections >= settled)

    async def evict(self) -> None:
        """Stop, so that another scope can have the slot. The people hear if that ends anything."""
        if self.is_busy and not self._is_stopping:
            self.hooks.tell(_EVICTED)
        await self.stop()

    async def measure_memory(self) -> None:
        if self._running:
            await self._look(self._running, exact_above=0)

    def stop_for_memory(self) -> None:
        if not self._is_stopping:
            self._report(_MOST_MEMORY.format(limit=spell_size(self._pool.max_memory)))
        self.memory = 0
        for scope in self._working:
            scope.cancel()

    async def close(self) -> None:
        """Stop for good. Codex may reconnect, but its requests start nothing."""
        self._is_closed = True
        await self._close_connections(self._connections)

    def begin_turn(self) -> None:
        self.in_turn = True
        self._has_old_views = self._running is not None
        self._told_of_disk = False

    def release(self) -> None:
        """Let the pool evict this sandbox, since no turn is using it now."""
        self.in_turn = False
        self._pool.changes.fire()

    async def end_turn(self) -> bool:
        """Check the disk once more, and return whether the turn used the sandbox."""
        has_worked, self.has_worked = self.has_worked, False
        self.release()
        if has_worked and self._running and await self._has_overrun(self._running):
            await self.stop()
        return has_worked

    async def serve(self, connection: ExecConnection) -> None:
        """Answer one connection's requests. The first of them starts the sandbox."""
        with anyio.CancelScope() as scope:
            self._connections.add(scope)
            try:
                async for first in connection.requests:
                    if self._is_closed:
                        await connection.refuse(first[1], "This conversation's sandbox is closed.")
                        continue
                    for earlier in self._working:  # It belongs to a thread that this replaces.
                        earlier.cancel()
                    self._working.add(scope)
                    async with self._one_at_a_time:
                        if await self._run(connection, first):
                            return
                    self._working.remove(scope)
            finally:
                self._connections.remove(scope)
                self._working.discard(scope)
                self._closed_connections += 1
                self._changes.fire()

    @property
    def _is_stopping(self) -> bool:
        return any(scope.cancel_called for scope in self._working)

    async def _close_connections(self, connections: set[anyio.CancelScope]) -> None:
        ending = {*connections}
        for scope in ending:
            scope.cancel()
        with anyio.CancelScope(shield=True):
            await self._changes.until(lambda: not ending & self._connections)

    async def _run(self, connection: ExecConnection, first: tuple[str, Json]) -> bool:
        """Run the sandbox until it dies or passes a limit. Return False if it did not start."""
        self.last_used = anyio.current_time()
        async with AsyncExitStack() as stack:
            try:
                running = await self._start(stack)
            except (SetupError, OSError, psutil.Error) as error:
                await self._refuse(connection, first[1], error)
                return False
            async with background() as tasks:

                async def forward_requests() -> None:
                    await self._forward(running, first[0])
                    async for text, _ in connection.requests:
                        await self._forward(running, text)

                async def watch() -> None:
                    await self._watch(running)
                    tasks.cancel_scope.cancel()

                tasks.start_soon(forward_requests)
                tasks.start_soon(watch)
                while answer := await running.executor.receive():
                    self._note_activity()
                    await connection.pass_on(*answer)
                    await anyio.lowlevel.checkpoint()  # Else a flood would hold up other scopes.
                log.warning("sandbox.died", scope=self._scope)
        return True

    async def _forward(self, running: _Running, text: str) -> None:
        if self.in_turn:
            self.has_worked = True
        self.last_used = anyio.current_time()
        self._note_activity()
        if self._has_old_views:
            self._has_old_views = False
            await running.executor.refresh_views()
        await running.executor.send(text)

    async def _refuse(self, connection: ExecConnection, request: Json, error: Exception) -> None:
        log.error("sandbox.not_started", scope=self._scope, cause=str(error))
        self.hooks.tell(f"No command can run here. {error}")
        await connection.refuse(request, str(error))

    def _note_activity(self) -> None:
        self._active_at = anyio.current_time()
        self._changes.fire()

    async def _start(self, stack: AsyncExitStack) -> _Running:
        spec = await self._take_slot_and_prepare(stack)
        self._pool.reserve.hold()
        inodes = limits.InodeMeter(spec.folders)
        await inodes.start()
        disk = await self._start_disk_meter(spec)
        needs_proxy = self._launcher.has_own_loopback and not spec.plan.network
        env, is_offline = spec.plan.env, self._settings.is_offline
        if is_offline:
            env = {**proxy.OFFLINE, **env}
        if needs_proxy:
            env = proxy.pointing_at_us(env, is_offline=is_offline)
        plan = replace(spec.plan, env=env, max_file=disk.largest_file)
        starting = executor.start(self._launcher, plan, before=_SURVIVE_A_FULL_FILE)
        process = await stack.enter_async_context(starting)
        helpers = process.helpers()
        _lower_priority(process.pid, helpers)
        if needs_proxy:
            listener = await proxy.listen_inside(helpers[-1].pid)
            tasks = await stack.enter_async_context(background())
            rules = proxy.Rules([*map(Destination.parse, plan.hosts)], self.hooks.may_reach)
            tasks.start_soon(proxy.serve, listener, rules, self._pool.tunnel_limit)
        root = None
        if self._launcher.has_own_loopback:  # Then it has all its namespaces.
            root = stack.enter_context(root_of(helpers[-1].pid))
        self._running = _Running(process, Processes(process.pid, root, helpers), disk, inodes)
        stack.callback(setattr, self, "memory", 0)
        stack.callback(setattr, self, "_running", None)
        return self._running

    async def _take_slot_and_prepare(self, stack: AsyncExitStack) -> SandboxSpec:
        """Get a slot and the spec. A copy that does not fit is tried again when space is freed."""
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

    async def _start_disk_meter(self, spec: SandboxSpec) -> limits.DiskMeter:
        def deleted_files() -> int:
            running = self._running
            return running.processes.deleted_files() if running else 0

        disk = limits.DiskMeter(
            spec.folders,
            free_of_charge=spec.free_of_charge,
            limit=self._settings.max_disk,
            deleted_but_open=deleted_files,
        )
        await disk.measure()
        self.disk_full = disk.is_full
        if self.disk_full:
            self._report_full_disk()
        return disk

    async def _watch(self, running: _Running) -> None:
        """Return when a limit is passed. A sandbox with nothing running in it costs nothing."""
        disk, before, spun = running.disk, Load(), 0.0
        while True:
            active_at = self._active_at
            await anyio.sleep(TICK)
            allowed = min(self._settings.max_memory, self.memory + self._pool.free_memory)
            load = await self._look(running, exact_above=allowed)
            if excess := self._exceeded_limit(load):
                self._report(f"This conversation's commands were stopped for {excess}.")
                return
            await self._pool.keep_within_memory()
            has_commands = load.processes > running.processes.when_idle
            if has_commands and (load.processes, load.cpu) != (before.processes, before.cpu):
                self._note_activity()
                spun += max(0, load.cpu - before.cpu)
            else:
                spun = 0
            before = load
            if spun > limits.SPINNING and await run_sync(running.processes.give_way):
                spun = 0
            is_stale = self._active_at > disk.measured_at
            due_in = disk.due_at - anyio.current_time() if is_stale else math.inf
            if await self._has_overrun(running, is_due=due_in <= 0):
                return
            self._pool.reserve.hold()
            if active_at == self._active_at:
                # The longer the commands have slept, the longer they are likely to sleep on.
                pause = min((anyio.current_time() - active_at) / 4, SLOW_TICK - TICK)
                await self._changes.wait(min(due_in, pause) if has_commands else due_in)

    async def _look(self, running: _Running, *, exact_above: int) -> Load:
        load = await run_sync(partial(running.processes.load, exact_above=exact_above))
        if self._running is running:
            self.memory = 0 if self._is_stopping else load.memory
        return load

    def _exceeded_limit(self, load: Load) -> str | None:
        if load.memory > (most := self._settings.max_memory):
            return f"using more than {spell_size(most)} of memory (--max-memory)"
        if load.tasks > limits.TOO_MANY_TASKS:
            return f"starting more than {limits.TOO_MANY_TASKS:,} processes and threads"
        return None

    async def _has_overrun(self, running: _Running, *, is_due: bool = False) -> bool:
        if await running.inodes.is_overrun():
            self._report(_TOO_MANY_FILES)
            return True
        disk = running.disk
        if disk.might_be_overrun() or is_due:
            await disk.measure()
        if disk.is_overrun:
            self._report_full_disk()
        return disk.is_overrun

    def _report_full_disk(self) -> None:
        why = f"--max-disk is {spell_size(self._settings.max_disk)}"
        if spare_space(self._settings.state_dir) < limits.SLACK:
            why = "the peer's disk is nearly full"
        if not self._told_of_disk:
            self._told_of_disk = True
            self._report(_DISK_FULL.format(why=why))

    def _report(self, text: str) -> None:
        log.warning("sandbox.over_limit", scope=self._scope, notice=text)
        self.hooks.tell(text)


def _lower_priority(group: int, processes: Sequence[psutil.Process]) -> None:
    """Make commands yield the processor to the peer, and be killed first if memory runs out."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PGRP, group, os.getpriority(os.PRIO_PROCESS, 0) + 5)
    for process in processes:
        with suppress(OSError):
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("500")
