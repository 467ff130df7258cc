"""The copies that no turn is using: one spare that is made ahead, and old ones that can go.

The spare belongs to a scope that nobody can write to. A scope that needs a copy takes it by a
rename, and another is made in the background. A small project needs none.

A copy in which nothing but caches was written goes once it has been idle a while, or at once if
room is needed. The caches in its HOME go with it, and the scope's next command gets a new copy.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import anyio
import structlog

from connector_codex.errors import SetupError
from connector_codex.runtime.sandbox.caches import CACHES
from connector_codex.runtime.workspace.current import CurrentTask
from connector_codex.runtime.workspace.task import ScopePaths
from connector_codex.runtime.workspace.workspace import Services, Workspace
from connector_codex.system import disk
from connector_codex.system.paths import real
from connector_codex.system.tasks import Signal

log = structlog.get_logger()

SPARE = "+spare"
"""The spare's scope. No real one has a plus in its name."""
WORTH_A_SPARE = 500
"""Files in the operator's folder. Fewer are copied in a moment."""
IDLE = 600
"""Seconds for which an untouched copy is kept."""
ROUND = 60
"""Seconds between bringing the spare up to date and looking for idle copies."""
PAUSE = 2
"""Seconds for which the scope that took the spare has the machine to itself."""

_BUILD_CACHES = (".cache/go-build", ".cache/ccache", ".cache/sccache")


class IdleCopies:
    def __init__(
        self, spare: ScopePaths, services: Services, open_unloaded: Callable[[str], Workspace]
    ) -> None:
        self.loaded: WeakValueDictionary[str, Workspace] = WeakValueDictionary()
        self._spare = spare
        self._services = services
        self._open_unloaded = open_unloaded
        self._used_at: dict[str, float] = {}
        """When each copy was last known to be in use. One that has been found touched has none."""
        self._making = anyio.Lock(fast_acquire=True)
        self._is_wanted = False
        self._taken = Signal()

    async def run(self) -> None:
        self._note_all_copies()
        async with self._making:
            await self._forget_spare()  # It may hold what today's settings withhold.
        while True:
            is_made = False
            try:
                await self._drop_untouched(needs_room=False)
                async with self._making:
                    if not self._spare.copy.exists():
                        await self._forget_spare()
                    if await anyio.to_thread.run_sync(self._is_worth_a_spare):
                        await self._open_unloaded(SPARE).prepare_as_spare()
                        is_made = True
                await self._services.shared.remove_unused()
            except (SetupError, OSError) as fault:
                log.warning("copies.not_tidied", cause=str(fault))
            if self._spare.copy.exists() or not is_made:
                await self._taken.wait(ROUND)
            await anyio.sleep(PAUSE)

    def note_use(self, scope: str) -> None:
        self._used_at[scope] = anyio.current_time()

    async def take_spare(self, current: CurrentTask) -> bool:
        """Give the scope the spare. One scope may wait for a spare that is being made."""
        if self._is_wanted or current.project is not self._services.project:
            return False
        self._is_wanted = True
        try:
            async with self._making:
                task = self._spare.read_task()
                return bool(
                    task
                    and self._spare.copy.exists()
                    and await current.take_over(self._spare, task)
                )
        finally:
            self._is_wanted = False
            self._taken.fire()

    async def make_room(self) -> None:
        self._note_all_copies()
        await self._drop_untouched(needs_room=True)
        await self._services.shared.remove_unused()

    def _note_all_copies(self) -> None:
        for copy in self._spare.state.glob("copies/*"):
            if "~" not in copy.name:
                self._used_at.setdefault(copy.name, anyio.current_time())

    async def _drop_untouched(self, *, needs_room: bool) -> None:
        self._used_at.pop(SPARE, None)
        for scope, used_at in [*self._used_at.items()]:
            if not needs_room and anyio.current_time() - used_at < IDLE:
                continue

            def is_still_idle(scope: str = scope, used_at: float = used_at) -> bool:
                loaded = self.loaded.get(scope)
                is_active = loaded and (loaded.sandbox.in_turn or loaded.sandbox.is_busy)
                return self._used_at.get(scope) == used_at and not is_active

            try:
                paths = ScopePaths(self._spare.state, scope)
                if is_still_idle() and paths.copy.exists():
                    workspace = self.loaded.get(scope) or self._open_unloaded(scope)
                    await workspace.remove_if_untouched(is_still_idle, needs_room=needs_room)
                    if is_still_idle() and not paths.copy.exists():
                        await self._drop_caches(paths.home)
            except SetupError as fault:
                log.warning("copy.not_dropped", scope=scope, cause=str(fault))
            if is_still_idle():
                del self._used_at[scope]

    async def _drop_caches(self, home: Path) -> None:
        """They are renamed before anything is awaited, since a turn may begin at any time."""
        downloads = (f"{cache.default}/{part}" for cache in CACHES for part in cache.parts)
        async with self._services.project.store.temp_dir() as gone:
            for number, name in enumerate((*downloads, *_BUILD_CACHES)):
                if real(folder := home / name) == folder:
                    with suppress(OSError):
                        folder.rename(gone / str(number))
            await disk.remove(gone)

    async def _forget_spare(self) -> None:
        self._services.project.store.let_go(self._spare.store_ref)
        await disk.remove(self._spare.records, self._spare.copy)

    def _is_worth_a_spare(self) -> bool:
        count = 0
        for _, folders, files in os.walk(self._services.project.top):
            folders[:] = (name for name in folders if name != ".git")
            if (count := count + len(files)) >= WORTH_A_SPARE:
                return disk.spare_space(self._spare.state) > disk.RESERVE
        return False
