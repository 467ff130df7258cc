"""The host: turns a mesh's messages into Codex turns, and their results into replies."""

from connector_codex.host.peer import Online, serve
from connector_codex.host.store.status import ScopeStatus, Status, read_status

__all__ = ["Online", "ScopeStatus", "Status", "read_status", "serve"]
