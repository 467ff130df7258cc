"""Fixtures and doubles that `tests/` and `smoke/` share. Pytest loads this as a plugin."""

pytest_plugins = [
    "tests.support.broker",
    "tests.support.cluster",
    "tests.support.folders",
    "tests.support.gitea",
    "tests.support.github",
    "tests.support.model",
    "tests.support.machine",
    "tests.support.peer",
    "tests.support.user",
]
