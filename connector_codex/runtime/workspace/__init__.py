"""Each scope's files: its copy of the project, and the way home for its work.

    the operator's folder ──▶ project ──▶ store ◀──▶ files, history ◀──▶ the scope's copy

`project` reads the operator's side. `files` and `history` touch the scope's side, only ever from
inside a sandbox. The two meet as trees in `store`, a repository of our own, where `work` compares
and merges them. `scope` is the front door.
"""
