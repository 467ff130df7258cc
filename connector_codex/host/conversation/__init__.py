"""What happens to a scope's requests, decided without I/O. Start with `transitions`."""
