"""The operator's MCP servers. They run outside the sandbox, so the peer stands in between.

Codex knows only `gateway`, on loopback. It never holds a server's secrets, and never decides
whether a call may be made. Only `listing` and `placement` load without the MCP SDK.
"""
