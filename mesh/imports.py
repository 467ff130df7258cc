"""Putting off an import that a dependency makes eagerly."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class _Deferred(ModuleType):
    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("__"):
            raise AttributeError(attribute)  # Tools that inspect modules are not using this one.
        return getattr(importlib.import_module(self.__name__), attribute)


@contextmanager
def deferring(name: str) -> Iterator[None]:
    """Within the block, `import name` gives a module that loads the real one on first use."""
    placeholder = _Deferred(name)
    sys.modules.setdefault(name, placeholder)
    try:
        yield
    finally:
        if sys.modules[name] is placeholder:
            del sys.modules[name]
