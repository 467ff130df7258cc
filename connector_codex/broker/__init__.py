"""The nats-server that `up` runs, and the record by which other commands find it."""
