"""The nats-server of `up`, the gateway in front of it, and how other commands find them."""
