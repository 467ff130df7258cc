"""The scopes that are in memory. The rest are only rows in the journal."""

from anyio.abc import TaskGroup

from connector_codex.host.conversation import events as v
from connector_codex.host.scopes.scope import Crowded, Mail, Scope
from connector_codex.host.services import Services

MAX_IDLE = 64
"""Each loaded thread costs Codex memory and file descriptors."""


class Scopes:
    def __init__(self, services: Services, tasks: TaskGroup) -> None:
        self._services = services
        self._tasks = tasks
        self._loaded: dict[str, Scope] = {}
        self._idle: dict[str, None] = {}
        """An ordered set, the longest idle first."""
        services.supervisor.on_death = lambda: self._tell_all(v.Died())
        services.health.on_restored = lambda: self._tell_all(v.AccountRestored())

    def post(self, name: str, mail: Mail) -> None:
        if name not in self._loaded:
            self._loaded[name] = Scope(name, self._services, self._tasks, self._went_idle)
            self._tasks.start_soon(self._run, name)
        self._idle.pop(name, None)
        self._loaded[name].post(mail)

    async def _run(self, name: str) -> None:
        await self._loaded[name].run()
        del self._loaded[name]
        self._idle.pop(name, None)

    def _went_idle(self, name: str) -> None:
        self._idle[name] = None
        if len(self._idle) > MAX_IDLE:
            self.post(next(iter(self._idle)), Crowded())

    def _tell_all(self, event: v.Event) -> None:
        for scope in self._loaded.values():
            scope.post(event)
