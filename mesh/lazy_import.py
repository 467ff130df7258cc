"""Keeping a library from loading an optional one that is slow to load and seldom needed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any


class _LoadedOnUse(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self.__name__), name)


@contextmanager
def deferring(name: str) -> Iterator[None]:
    """Make `import name` in the block give a module that loads when something in it is used."""
    deferred = sys.modules.setdefault(name, _LoadedOnUse(name))
    try:
        yield
    finally:
        if isinstance(deferred, _LoadedOnUse):
            del sys.modules[name]
