"""A person on the mesh: who they are, what they send, and which replies are theirs.

Nothing here prints, exits or reads a terminal. `chat.Screen` and `ask.Progress` are what a user
interface provides.
"""
