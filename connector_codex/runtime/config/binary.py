"""Finding a Codex that is new enough."""

import json
import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import structlog

from connector_codex.errors import SetupError
from connector_codex.system.paths import joined, real, search_path

log = structlog.get_logger()

OLDEST = (0, 173, 0)
NEWEST_TESTED = (0, 177, 4)

_MANIFEST = "codex-package.json"
_INSTALL = "Run `npm install -g @openai/codex@latest`, or install cotal-codex with [codex]."


@dataclass(frozen=True)
class Binary:
    path: Path
    """The program itself, past any link or npm launcher."""
    found_at: Path
    version: tuple[int, ...]

    @property
    def install(self) -> Path:
        """What must be readable in the sandbox, where Codex runs itself and its helpers."""
        package = self.path.parent.parent
        return package if (package / _MANIFEST).is_file() else self.path

    @property
    def launchers(self) -> list[Path]:
        """The files that decide which program we find at the next start."""
        target = real(self.found_at)
        return [self.found_at, target.parent.parent if target.suffix == ".js" else target]


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def find_binary(given: Path | None) -> Binary:
    """Find the Codex that `--codex-bin` names, or else the user's own, or else our extra's."""
    location = given or _installed() or _bundled()
    if location is None:
        raise SetupError("Codex is not installed", _INSTALL)
    binary = _examine(location)
    if binary.version < OLDEST and not given and (bundled := _bundled()):
        log.warning("codex.too_old", path=str(location), using=str(bundled))
        binary = _examine(bundled)
    if binary.version < OLDEST:
        raise SetupError(
            f"Codex {dotted(binary.version)} at {location} is too old: "
            f"keeping conversations apart needs {dotted(OLDEST)} or later",
            "Name a newer one with --codex-bin, or leave that flag out." if given else _INSTALL,
        )
    if binary.version > NEWEST_TESTED:
        log.warning("codex.untested", version=dotted(binary.version), tested=dotted(NEWEST_TESTED))
    return binary


def _installed() -> Path | None:
    official = Path.home() / ".local/bin"
    found = shutil.which("codex", path=joined([*search_path(), official]))
    return Path(found) if found else None


def _bundled() -> Path | None:
    try:
        import codex_cli_bin

        return Path(codex_cli_bin.bundled_codex_path())
    except (ImportError, FileNotFoundError):
        return None


def _examine(location: Path) -> Binary:
    path = _behind_launcher(real(location))
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise SetupError(f"{location} is not a program", "Give --codex-bin the path of `codex`.")
    version = re.search(r"(\d+)\.(\d+)\.(\d+)", _version_text(path))
    if not version:
        raise SetupError(f"{location} does not tell its version, as Codex would", _INSTALL)
    return Binary(path, location, tuple(map(int, version.groups())))


def _behind_launcher(path: Path) -> Path:
    """npm's `codex` is a Node script that starts the program from a package beside or below it."""
    if path.name != "codex.js":
        return path
    package = path.parent.parent
    homes = (package / "node_modules/@openai", package.parent)
    programs = (found for home in homes for found in home.glob("codex-*/vendor/*/bin/codex"))
    return real(next(programs, path))


def _version_text(path: Path) -> str:
    # Reading the package's manifest saves a process at every start.
    with suppress(OSError, ValueError, KeyError):
        return str(json.loads((path.parent.parent / _MANIFEST).read_bytes())["version"])
    try:
        done = subprocess.run(
            [path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=10
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace") if done.stdout.startswith(b"codex") else ""
