"""Where the operator has told a tool to keep a folder, by a variable or in the tool's settings.

Commands do not get those settings, so the choice is passed on to them in a variable.
"""

import os
import re
from functools import cache
from pathlib import Path

from connector_codex.system.paths import read_plain_file, real

MAVEN_REPOSITORY = "maven.repo.local"
"""Maven has no variable for it. This is the property that takes the place of one."""

_QUOTED = r""" *= *["'](.+?)["']"""
_IN_A_FILE = (
    ("GOPATH", ".config/go/env", r"^GOPATH=(.+)"),
    ("GOMODCACHE", ".config/go/env", r"^GOMODCACHE=(.+)"),
    (MAVEN_REPOSITORY, ".m2/settings.xml", r"<localRepository>\s*([^<\s]+)\s*<"),
    ("npm_config_cache", ".npmrc", r"^cache *= *(.+)"),
    ("npm_config_store_dir", ".config/pnpm/config.yaml", r"^storeDir: *(.+)"),
    ("npm_config_store_dir", ".npmrc", r"^store-dir *= *(.+)"),
    ("npm_config_store_dir", ".config/pnpm/rc", r"^store-dir *= *(.+)"),
    ("PIP_CACHE_DIR", ".config/pip/pip.conf", r"^cache-dir *= *(.+)"),
    ("UV_CACHE_DIR", ".config/uv/uv.toml", f"^cache-dir{_QUOTED}"),
    ("POETRY_CACHE_DIR", ".config/pypoetry/config.toml", f"^cache-dir{_QUOTED}"),
    ("POETRY_VIRTUALENVS_PATH", ".config/pypoetry/config.toml", f"^path{_QUOTED}"),
)
"""Each variable, with a file in HOME that can set the same, and the line there that does."""


def chosen_for(variable: str) -> str | None:
    """The variable's value, or else what the tool's settings had for it at the first look."""
    lines = (re.search(line, _read(_place(f)), re.M) for v, f, line in _IN_A_FILE if v == variable)
    written = (re.sub(r"^(~|\$\{(user\.home|HOME)\})/", "", line[1]) for line in lines if line)
    return os.environ.get(variable) or next(written, None)


def settings_files() -> list[Path]:
    """Whoever could write to one of these could choose which folder commands are given."""
    return [_place(file) for _, file, _ in _IN_A_FILE]


def _place(file: str) -> Path:
    if file.startswith(".config/") and (moved := os.environ.get("XDG_CONFIG_HOME")):
        return Path.home() / moved / file.removeprefix(".config/")
    return Path.home() / file


@cache
def _read(file: Path) -> str:
    return re.sub(r"(?s)<!--.*?-->", "", read_plain_file(real(file), 2**20))
