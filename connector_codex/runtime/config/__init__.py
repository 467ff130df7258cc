"""Which Codex runs, on whose account, and with what settings."""
