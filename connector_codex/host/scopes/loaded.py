"""Loads a scope when mail comes for it, and unloads idle ones when too many are in memory."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio

from connector_codex.host.conversation import events as on
from connector_codex.host.request import ScopeId
from connector_codex.host.scopes.scope import HostServices, Scope, ScopeActivity
from connector_codex.system.tasks import Signal

MAX_IDLE = 64
"""Idle scopes that may stay loaded. Each one's thread costs Codex memory and file descriptors."""


class LoadedScopes:
    """The scopes that are in memory, each running as a task. All mail for a scope passes here."""

    def __init__(self, services: HostServices) -> None:
        self._services = services
        self._loaded: dict[ScopeId, Scope] = {}
        self._unloadable: dict[ScopeId, None] = {}
        """Scopes that are idle, or that wait with a thread open. The oldest is first."""
        self._held: dict[ScopeId, list[on.Event]] = {}
        """The mail of each scope that is being kept unloaded."""
        self._unloads = Signal()

    def activities(self) -> list[ScopeActivity]:
        """Return what each busy scope is doing."""
        return [activity for scope in self._loaded.values() if (activity := scope.activity)]

    def names(self) -> list[ScopeId]:
        return list(self._loaded)

    def post(self, name: ScopeId, event: on.Event) -> None:
        """Give a scope an event, loading the scope if need be."""
        self._unloadable.pop(name, None)
        if name in self._held:
            self._held[name].append(event)
            return
        if name not in self._loaded:
            self._loaded[name] = Scope(name, self._services)
            self._services.tasks.start_soon(self._run, name)
        self._loaded[name].post(event)

    @asynccontextmanager
    async def kept_unloaded(self, name: ScopeId) -> AsyncIterator[bool]:
        """Unload an idle scope and hold back its mail during the block. Yields False if busy."""
        held = self._held[name] = []
        try:
            if scope := self._loaded.get(name):
                scope.post(on.UnloadWanted())
            with anyio.move_on_after(self._services.settings.timing.stop):
                await self._unloads.until(lambda: name not in self._loaded)
            yield name not in self._loaded and not held
        finally:
            for event in self._held.pop(name):
                self.post(name, event)

    async def _run(self, name: ScopeId) -> None:
        await self._loaded[name].run(caught_up=partial(self._caught_up, name))
        del self._loaded[name]
        self._unloads.fire()
        self._unloadable.pop(name, None)

    def _caught_up(self, name: ScopeId, can_unload: bool) -> None:
        self._unloadable.pop(name, None)
        if can_unload:
            self._unloadable[name] = None
        if len(self._unloadable) > MAX_IDLE:
            self.post(next(iter(self._unloadable)), on.UnloadWanted())
