"""What the peer needs of the operating system: processes, tasks, paths, memory and disk space."""
