"""The scopes that are in memory: each has a mailbox, a thread, and a turn that it attends."""
