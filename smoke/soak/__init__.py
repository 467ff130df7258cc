"""Requests and faults in a seeded order, then an audit of the broker, the disk and the branches.

`run` sets it going. `senders`, `mishaps`, `provider` and `project` play their parts, and note what
they see as `evidence`. `audit` and `branches` judge that, with none of the peer's code.
"""
