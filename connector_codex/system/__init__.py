"""What the peer needs of the operating system: processes, tasks, paths and disk space."""
