"""The way in: `sources` takes a message, `router` reads it, `admission` journals it."""
