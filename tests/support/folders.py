"""Scratch space outside /tmp, where Codex refuses to keep its helper programs."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import platformdirs
import pytest


@contextmanager
def scratch_folder():
    root = platformdirs.user_cache_path("cotal-codex-tests", ensure_exists=True)
    with tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True) as name:
        yield Path(name).resolve()


@pytest.fixture
def folder():
    with scratch_folder() as path:
        yield path


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"
