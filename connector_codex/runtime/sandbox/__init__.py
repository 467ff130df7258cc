"""The sandbox around a scope's commands.

    app-server ── WebSocket ──▶ bridge ── stdio ──▶ launcher [ exec-server, commands ]
                                proxy ◀── a port on the sandbox's own loopback

`policy` writes a `Plan`, and a launcher turns that into a command. A `Sandbox` is one scope's
sandbox over time: started by its first command, watched by `limits`, and stopped by a cancel.
"""
