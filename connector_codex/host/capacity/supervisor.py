"""Keeps one app-server running."""

from collections.abc import Callable
from contextlib import suppress

import anyio
import structlog

from connector_codex.app_server import AppServer, AppServerError, Refused
from connector_codex.errors import SetupError
from connector_codex.host.capacity.outages import Health
from connector_codex.host.capacity.slots import Slots
from connector_codex.runtime import Codex
from connector_codex.settings import Timing

log = structlog.get_logger()

LONGEST_DELAY = 60
STABLE = 60
"""Seconds after which a death is no longer one of a series."""


class Supervisor:
    def __init__(self, codex: Codex, slots: Slots, health: Health, timing: Timing) -> None:
        self.started = anyio.Event()
        self.on_death: Callable[[], None] = lambda: None
        self._codex = codex
        self._slots = slots
        self._health = health
        self._timing = timing
        self._watching = anyio.CancelScope()

    def restart(self, server: AppServer) -> None:
        if server is self._slots.server:
            self._watching.cancel()

    async def run(self) -> None:
        """If Codex does not start the first time, that is the operator's to mend: raise."""
        while True:
            began = anyio.current_time()
            try:
                async with self._codex.launch() as server:
                    await self._watch(server)
            except (AppServerError, SetupError) as error:
                if self.started.is_set():
                    log.error("codex.launch_failed", cause=str(error))
                elif isinstance(error, SetupError):
                    raise
                else:
                    advice = "Run `cotal-codex doctor`."
                    raise SetupError(f"Codex did not start: {error}. {advice}") from error
            in_a_series = anyio.current_time() - began < STABLE
            self._health.deaths = self._health.deaths * in_a_series + 1
            self._slots.use(None)
            self.on_death()
            delay = self._delay(self._health.deaths)
            log.warning("codex.died", in_a_row=self._health.deaths, restart_in=delay)
            await anyio.sleep(delay)

    def _delay(self, deaths: int) -> float:
        return min(self._timing.relaunch * 2.0 ** min(deaths - 2, 20), LONGEST_DELAY) * (deaths > 1)

    async def _watch(self, server: AppServer) -> None:
        """Return when it is gone or should be. A ping tells a hang from a long, quiet command."""
        with anyio.CancelScope() as self._watching, suppress(AppServerError):
            self._slots.use(server)
            self.started.set()
            while True:
                with anyio.move_on_after(self._timing.ping):
                    return await server.closed()
                if self._health.outage and self._codex.has_new_login():
                    log.info("account.new_login")
                    return None
                with suppress(Refused):
                    await server.ping(timeout=2 * self._timing.ping)
