"""Keeps one app-server running."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import structlog

from connector_codex.app_server import AppServer, AppServerError, Refused
from connector_codex.errors import SetupError
from connector_codex.host.capacity.outages import Outages, doubled
from connector_codex.runtime import Codex
from connector_codex.settings import Timing

log = structlog.get_logger()

LONGEST_DELAY = 60
STABLE = 60
"""Seconds after which a death is no longer one of a series."""


class Supervisor:
    """Starts Codex's app-server again whenever it dies, hangs or needs a new login."""

    def __init__(self, codex: Codex, outages: Outages, timing: Timing) -> None:
        self.started = anyio.Event()
        self.deaths = 0
        """How often Codex has died since it last did anything useful."""
        self._codex = codex
        self._outages = outages
        self._timing = timing
        self._watching = anyio.CancelScope()
        self._meanwhile: Callable[[], Awaitable[None]] | None = None

    def restart(self, meanwhile: Callable[[], Awaitable[None]] | None = None) -> None:
        """With `meanwhile`, which runs while there is no Codex, it does not count as a death."""
        self._meanwhile = meanwhile or self._meanwhile
        self._watching.cancel()

    async def run(self, use: Callable[[AppServer | None], None]) -> None:
        """Keep Codex running, and call `use` with each new server, or with None when one dies.

        If Codex does not start the first time, raise `SetupError`: that is for the operator to
        mend.
        """
        while True:
            began = anyio.current_time()
            try:
                async with self._codex.launch() as server:
                    use(server)
                    self.started.set()
                    await self._watch(server)
            except (AppServerError, SetupError) as error:
                if self.started.is_set():
                    log.error("codex.launch_failed", cause=str(error))
                elif isinstance(error, SetupError):
                    raise
                else:
                    advice = "Run `cotal-codex doctor`."
                    raise SetupError(f"Codex did not start: {error}. {advice}") from error
            if meanwhile := self._meanwhile:
                self._meanwhile = None
                await meanwhile()
                continue
            if anyio.current_time() - began >= STABLE:
                self.deaths = 0
            self.deaths += 1
            use(None)
            delay = 0.0
            if self.deaths > 1:
                delay = doubled(self._timing.relaunch, self.deaths - 2, LONGEST_DELAY)
            log.warning("codex.died", in_a_row=self.deaths, restart_in=delay)
            await anyio.sleep(delay)

    async def _watch(self, server: AppServer) -> None:
        """Return when the server is gone or should be. A ping tells a hang from a long command."""
        with anyio.CancelScope() as self._watching, suppress(AppServerError):
            while True:
                with anyio.move_on_after(self._timing.ping):
                    return await server.closed()
                if self._outages.general and self._codex.has_new_login():
                    log.info("account.new_login")
                    return None
                with suppress(Refused):
                    await server.ping(timeout=2 * self._timing.ping)
