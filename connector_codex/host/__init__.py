"""The host: turns a mesh's messages into Codex turns, and their results into replies.

inbound ──▶ scopes ──▶ outbox        `conversation` decides, `capacity` grants Codex,
                                     `store` remembers, and `wiring` puts them together.
"""
