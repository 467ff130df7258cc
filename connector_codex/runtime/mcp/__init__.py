"""The operator's MCP servers. They run outside the sandbox, so the peer stands in between.

    Codex ── HTTP on loopback, a token for each thread ──▶ proxy ──▶ client ──▶ the server

Codex never holds a server's secrets, and never decides whether a call may be made. `listing` reads
the config file's tables, and `placement` checks that no sender can change what a server runs. Only
those two load without the MCP SDK.
"""
