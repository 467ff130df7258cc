"""The user interfaces of `chat` and `ask`, for a terminal and for a pipe."""
