"""Whether a scope may use Codex now: its process, the slots, outages and the hourly limit."""
