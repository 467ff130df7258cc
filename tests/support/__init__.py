"""Fixtures and doubles that `tests/` and `smoke/` share. Pytest loads this as a plugin."""

import gc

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


def pytest_collection_finish():
    """Spare each full collection the search through all the tests and libraries."""
    gc.freeze()
