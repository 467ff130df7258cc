"""A person on the mesh: `chat`, `ask` and `who`. None of it loads the host."""
