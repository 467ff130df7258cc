"""Fixtures and doubles that `tests/` and `smoke/` share. Pytest loads this as a plugin."""

pytest_plugins = ["tests.support.folders", "tests.support.model"]
