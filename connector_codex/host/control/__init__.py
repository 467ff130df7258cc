"""The operator's way into a running peer: a socket in the state folder, and what it serves."""
