"""What a file's or folder's name says about it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

NEVER_WORK = ("node_modules", ".venv", "venv/", ".env/", "__pycache__/")
"""Treated as ignored even where the project forgets to, or has no git."""

_DEPENDENCIES = {
    *("node_modules", "bower_components", "jspm_packages", ".yarn", ".pnp.cjs", ".pnp.loader.mjs"),
    *(".venv", "__pypackages__", ".pixi", "vendor", "deps", "Pods", ".dart_tool", "elm-stuff"),
}
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")


def is_env_file(path: str) -> bool:
    return path.rpartition("/")[2].startswith(".env")


def is_cotals(path: str) -> bool:
    return ".cotal" in path.split("/")


def is_template(path: str) -> bool:
    return path.endswith(("example", "sample", "template"))


def is_dependency(top: Path, ignored: str) -> bool:
    """Whether something that git ignores is what the project's code needs in order to run."""
    *above, name = ignored.split("/")
    if name in _DEPENDENCIES or above[-1:] in ([".yarn"], ["vendor"]):
        return True
    return any(os.access(top / ignored / mark, os.F_OK) for mark in _ENVIRONMENTS)


def as_pattern(path: str) -> str:
    """The line of an ignore file that matches just this path."""
    return "/" + re.sub(r"([*?\[\\ ])", r"\\\1", path).replace("\n", "?")


def as_branch(text: str) -> str:
    """A few words of the text's first line, fit for a branch's name."""
    return "-".join(re.findall(r"[^\W_]+", text.lower().partition("\n")[0])[:6])[:48].strip("-")


def listed(paths: Sequence[str], most: int = 10) -> str:
    """For a sentence. A sender chose these names, so none may start a line."""
    shown = ", ".join(path if path.isprintable() else ascii(path) for path in paths[:most])
    return shown if len(paths) <= most else f"{shown} and {len(paths) - most:,} more"
