"""What keeps a peer from growing over months."""

import time
from contextlib import suppress

import anyio

from connector_codex.host.naming import slug_of
from connector_codex.host.services import Services
from connector_codex.host.store.requests import DAY

SCRATCH_KEPT = 30 * DAY


async def keep_tidy(services: Services) -> None:
    """The first round waits too, so that the broker can redeliver before anything is forgotten."""
    journal = services.journal
    while True:
        await anyio.sleep(services.settings.timing.tidy)
        now = time.time()
        journal.prune(now=now)
        old = [
            s.name for s in journal.scopes() if s.has_scratch and s.last_active < now - SCRATCH_KEPT
        ]
        for name in old:
            await services.codex.workspaces.discard(slug_of(name))
            journal.update_scope(name, has_scratch=False)
        await services.codex.workspaces.tidy()
        _return_free_memory()


def _return_free_memory() -> None:
    """Unless asked, glibc keeps the gaps in its heap, which grow with the messages handled."""
    with suppress(ImportError, AttributeError):  # Other C libraries have no such call.
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)
