"""The sandbox around a scope's commands.

    app-server ── WebSocket ──▶ bridge ── stdio ──▶ launcher [ exec-server, commands ]
                                proxy ◀── a port on the sandbox's own loopback

Codex's app-server stays outside, with the login, and can run nothing itself. `policy` writes a
`Plan`, and a launcher turns that into a command. A `Sandbox` is started by its scope's first
command, holds a slot in the `pool`, is watched by `limits`, and is stopped by a cancel. `proof`
checks all this at each start.
"""
