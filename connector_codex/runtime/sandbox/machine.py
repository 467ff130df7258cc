"""One scope's sandbox over time: started by a command, kept within its limits, and stopped."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import anyio
import psutil
import structlog

from connector_codex.app_server import Json
from connector_codex.errors import SetupError
from connector_codex.runtime.sandbox import executor, limits, proxy
from connector_codex.runtime.sandbox.bridge import Line
from connector_codex.runtime.sandbox.executor import Executor
from connector_codex.runtime.sandbox.plan import Launcher, Plan
from connector_codex.settings import CodexSettings, spell_size
from mesh.tasks import Signal, background

log = structlog.get_logger()

TICK = 0.2
"""Seconds between looks at a sandbox that has something running."""

_DISK_FULL = (
    "This conversation has filled its disk space ({why}), so its commands were stopped. They "
    "can now only read and delete. Once there is room, writing works from the next message on."
)


class Minder(Protocol):
    """Whoever speaks for the scope's people."""

    async def may_reach(self, host: str) -> bool:
        """Asked about a host that `--allow-host` does not name."""

    def tell(self, text: str) -> None:
        """Something has happened to the sandbox that the people and the model should know of."""


@dataclass(frozen=True)
class Provision:
    plan: Plan
    folders: Sequence[Path]
    """Those whose size counts against the scope. The first exists."""
    free_of_charge: int
    """Bytes of them that the scope did not add."""


class Provider(Protocol):
    async def provide(self) -> Provision:
        """Make what the sandbox needs. That may take minutes."""

    async def admit(self) -> None:
        """A turn is about to do its first work there."""


class Fleet:
    """The live sandboxes. Each holds two inotify instances, of which a user often has 128."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._live: dict[Machine, None] = {}
        self.changes = Signal()

    @asynccontextmanager
    async def berth(self, machine: "Machine") -> AsyncIterator[None]:
        while len(self._live) >= self._size:
            if idle := [each for each in self._live if not each.in_turn]:
                await min(idle, key=lambda each: (each.is_busy, each.last_used)).stop()
            else:
                await self.changes.wait()
        self._live[machine] = None
        try:
            yield
        finally:
            del self._live[machine]
            self.changes.fire()


class Machine:
    def __init__(
        self,
        scope: str,
        provider: Provider,
        minder: Minder,
        *,
        greeting: Json,
        launcher: Launcher,
        fleet: Fleet,
        settings: CodexSettings,
    ) -> None:
        self.greeting = greeting
        self.in_turn = False
        self.has_worked = False
        """Whether the turn has used the sandbox."""
        self.last_used = 0.0
        self.is_cramped = False
        """Whether it was started with no room to write, so that it can only clear up."""
        self._scope = scope
        self._provider = provider
        self._minder = minder
        self._launcher = launcher
        self._fleet = fleet
        self._settings = settings
        self._lines: set[anyio.CancelScope] = set()
        self._working: set[anyio.CancelScope] = set()
        self._changes = Signal()
        self._running: tuple[Executor, int] | None = None
        """With the number of processes that it has at rest."""
        self._disk: limits.DiskMeter | None = None
        self._looking = anyio.Lock(fast_acquire=True)

    @property
    def is_busy(self) -> bool:
        """Whether any process of a sender's is left in it."""
        return self._running is not None and self._load().processes > self._running[1]

    @property
    def may_write(self) -> bool:
        return self.has_worked or self.is_busy

    async def stop(self) -> None:
        """End every process, and any copy that is being made. The next command starts it again."""
        await self._end(self._working)

    async def close(self) -> None:
        await self._end(self._lines)

    def begin_turn(self) -> None:
        self.in_turn = True

    def release(self) -> None:
        self.in_turn = False
        self._fleet.changes.fire()

    async def end_turn(self) -> bool:
        """Whether the turn used the sandbox."""
        has_worked, self.has_worked = self.has_worked, False
        self.release()
        if has_worked and self._running and await self._has_overrun_the_disk():
            await self.stop()
        return has_worked

    async def attend(self, line: Line) -> None:
        with anyio.CancelScope() as scope:
            self._lines.add(scope)
            try:
                async for first in line.requests:
                    self._working.add(scope)
                    if await self._serve(line, first):
                        return
                    self._working.remove(scope)
            finally:
                self._lines.remove(scope)
                self._working.discard(scope)
                self._changes.fire()

    async def _end(self, lines: set[anyio.CancelScope]) -> None:
        ending = {*lines}
        for scope in ending:
            scope.cancel()
        with anyio.CancelScope(shield=True):
            await self._changes.until(lambda: not ending & self._lines)

    async def _serve(self, line: Line, first: tuple[str, Json]) -> bool:
        """Run a sandbox until it dies or passes a limit. False if it did not start."""
        self.last_used = anyio.current_time()
        async with AsyncExitStack() as stack:
            try:
                running = await self._start(stack)
            except (SetupError, OSError, psutil.Error) as error:
                log.error("sandbox.not_started", scope=self._scope, cause=str(error))
                self._minder.tell(f"No command can run here. {error}")
                await line.refuse(first[1], str(error))
                return False
            async with anyio.create_task_group() as tasks:

                async def carry_in() -> None:
                    await self._pass_in(running, first[0])
                    async for text, _ in line.requests:
                        await self._pass_in(running, text)

                async def watch() -> None:
                    await self._watch()
                    tasks.cancel_scope.cancel()

                tasks.start_soon(carry_in)
                tasks.start_soon(watch)
                while answer := await running.receive():
                    await line.pass_on(*answer)
                    await anyio.lowlevel.checkpoint()
                log.warning("sandbox.died", scope=self._scope)
                tasks.cancel_scope.cancel()
        return True

    async def _pass_in(self, running: Executor, text: str) -> None:
        if self.in_turn and not self.has_worked:
            self.has_worked = True
            await self._provider.admit()
        self.last_used = anyio.current_time()
        self._changes.fire()
        await running.send(text)

    async def _start(self, stack: AsyncExitStack) -> Executor:
        await stack.enter_async_context(self._fleet.berth(self))
        provision = await self._provider.provide()
        self._disk = disk = limits.DiskMeter(
            provision.folders,
            free_of_charge=provision.free_of_charge,
            limit=self._settings.max_disk,
        )
        await disk.measure()
        self.is_cramped = disk.room < limits.SLACK
        if self.is_cramped:
            self._minder.tell(_DISK_FULL.format(why=self._disk_limit()))
        plan = replace(provision.plan, max_file=0 if self.is_cramped else disk.room + limits.SLACK)
        needs_proxy = self._launcher.has_own_loopback and not plan.network
        if needs_proxy:
            plan = replace(plan, env=proxy.VARIABLES | dict(plan.env))
        running = await stack.enter_async_context(executor.start(self._launcher, plan))
        helpers = running.helpers()
        _give_way(helpers[-1])
        if needs_proxy:
            tasks = await stack.enter_async_context(background())
            tasks.start_soon(proxy.serve, await proxy.listen_inside(helpers[-1].pid), self._allows)
        self._running = running, len(helpers)
        stack.callback(setattr, self, "_running", None)
        return running

    async def _allows(self, host: str) -> bool:
        if proxy.is_listed(host, self._settings.allow_hosts):
            return True
        return await self._minder.may_reach(host)

    async def _watch(self) -> None:
        """Return when a limit is passed. A sandbox with nothing running in it costs nothing."""
        assert self._running
        _, at_rest = self._running
        while True:
            used_at = self.last_used
            await anyio.sleep(TICK)
            load = await anyio.to_thread.run_sync(self._load)
            if load.memory > self._settings.max_memory:
                limit = f"{spell_size(self._settings.max_memory)} of memory (--max-memory)"
                return self._report(
                    f"This conversation's commands were stopped for using more than {limit}."
                )
            if load.tasks > limits.MAX_TASKS + at_rest:  # The kernel's own limit spares root.
                limit = f"{limits.MAX_TASKS:,} processes and threads"
                return self._report(
                    f"This conversation's commands were stopped for starting more than {limit}."
                )
            if await self._has_overrun_the_disk():
                return None
            if load.processes <= at_rest and used_at == self.last_used:
                await self._changes.wait(limits.REMEASURE)

    def _load(self) -> limits.Load:
        if (running := self._running) is None:
            return limits.Load()
        return limits.load_of(running[0].pid, memory_limit=self._settings.max_memory)

    async def _has_overrun_the_disk(self) -> bool:
        assert self._disk
        async with self._looking:
            if overrun := await self._disk.is_overrun():
                self._report(_DISK_FULL.format(why=self._disk_limit()))
        return overrun

    def _disk_limit(self) -> str:
        if limits.spare_room(self._settings.state_dir) < limits.SLACK:
            return "the peer's disk is nearly full"
        return f"--max-disk is {spell_size(self._settings.max_disk)}"

    def _report(self, text: str) -> None:
        log.warning("sandbox.over_limit", scope=self._scope, notice=text)
        self._minder.tell(text)


def _give_way(process: psutil.Process) -> None:
    """Commands inherit this: they yield the processor to the peer, and are first to be killed."""
    with suppress(OSError):
        Path(f"/proc/{process.pid}/oom_score_adj").write_text("500")
        for thread in process.threads():
            os.setpriority(os.PRIO_PROCESS, thread.id, 5)
