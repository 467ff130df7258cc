"""What the peer costs over bare Codex. `python -m smoke.bench --help` lists the measures."""
