"""What commands must be able to read for the programs on PATH to work.

The folder above a `bin` often holds credentials too (`~/.cargo`, `~/.docker`, `~/.local`), so only
the parts of it that are known to hold code are opened.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from connector_codex.system.paths import (
    MAX_LINKS,
    joined,
    links_on_the_way,
    outermost,
    read_plain_file,
    real,
    within,
)

SYSTEM = tuple(map(Path, ("/usr", "/bin", "/etc", "/lib", "/lib64", "/sbin", "/nix/store")))
"""The folders that a launcher opens to every command."""

_KERNEL = (Path("/proc"), Path("/dev"))
_CODE = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")
_VERSION_MANAGER = ("shims", "versions", "version", "installs", "plugins", "pyenv.d", "rbenv.d")
_HOMEBREW = ("Cellar", "opt", "Frameworks", "etc/ca-certificates", "etc/openssl@3")
_SELF_CONTAINED = ("pyvenv.cfg", "go.env", "release")
"""These files mark a virtual environment, Go and a JDK, whose whole folders are code."""


@dataclass(frozen=True)
class _ToolFolder:
    """Where a program keeps what it runs. It would look under HOME, which commands do not get."""

    program: str
    variable: str
    default: str
    parts: tuple[str, ...] = (".",)


_TOOL_FOLDERS = (
    _ToolFolder("pyenv", "PYENV_ROOT", ".pyenv", _VERSION_MANAGER),
    _ToolFolder("rustup", "RUSTUP_HOME", ".rustup", ("toolchains", "settings.toml")),
    _ToolFolder("uv", "UV_PYTHON_INSTALL_DIR", ".local/share/uv/python"),
)
_DOWNLOADS = (
    _ToolFolder("cargo", "CARGO_HOME", ".cargo", ("registry", "git/checkouts")),
    _ToolFolder("go", "GOMODCACHE", "go/pkg/mod"),
)

_SELECTORS = ("JAVA_HOME", "PYENV_VERSION", "RUSTUP_TOOLCHAIN", "VIRTUAL_ENV")
"""Variables that only choose among installed versions."""
_AUTHORITIES = (
    *("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS", "PIP_CERT"),
    *("REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE"),
)
"""Variables that name the certificates which the operator's installs trust."""


@dataclass(frozen=True)
class Toolchains:
    paths: Sequence[Path]
    environment: dict[str, str]


def find_toolchains(
    search: Sequence[Path], *, writable: Sequence[Path], network: bool
) -> Toolchains:
    """Find what the programs in the `search` folders need.

    `writable` holds the folders whose contents a sender may have arranged.
    """
    paths = [part for entry in search for part in _installation(entry, writable)]
    environment = {name: os.environ[name] for name in _SELECTORS if name in os.environ}
    trusted = {name: os.environ[name] for name in _AUTHORITIES if os.environ.get(name)}
    environment |= trusted
    paths += [path for path in map(Path, trusted.values()) if path.is_absolute()]
    # With a network these tools need a cache that they can write to, and make one in their HOME.
    for tool in _TOOL_FOLDERS if network else (*_TOOL_FOLDERS, *_DOWNLOADS):
        root = Path.home() / os.environ.get(tool.variable, tool.default)
        if root.is_dir() and shutil.which(tool.program, path=joined(search)):
            paths += _present(root, tool.parts)
            environment[tool.variable] = str(root)
    paths = _openable(paths, writable)
    for entry in search:
        for target in _link_targets(entry, writable):
            if not within(target, paths) and not _is_system(target, writable):
                paths += _openable(_behind_link(target, writable), writable)
    return Toolchains(outermost(paths), environment)


def virtual_environment(folders: Iterable[Path]) -> Path | None:
    places = (folder / name for folder in folders for name in (".venv", "venv", "env", ".env"))
    return next((place for place in places if _present(place, ["pyvenv.cfg"])), None)


def interpreter_of(venv: Path, *, untrusted: Sequence[Path]) -> list[Path]:
    """Find the Python behind a virtual environment, which need not be on PATH.

    A sender may have written the line that names it. So it counts only if it leads to a standard
    library, by a way that passes through nothing `untrusted`.
    """
    found = re.search(r"^home *= *(/[^\0]*?) *$", read_plain_file(venv / "pyvenv.cfg"), re.M)
    if not found:
        return []
    programs = Path(os.path.normpath(found[1]))
    way = (*links_on_the_way(programs), real(programs))
    if programs.name != "bin" or any(within(step, [*untrusted, *_KERNEL]) for step in way):
        return []
    with suppress(OSError):
        if any(programs.parent.glob("lib*/python3*/os.py")):
            return _openable(_installation(programs, ()), ())
    return []


def _installation(programs: Path, writable: Sequence[Path]) -> list[Path]:
    """List a folder of programs, and the code around it that they load."""
    prefix = programs.parent
    if programs.name not in ("bin", "sbin", "shims") or _holds_home(prefix):
        return [programs]
    if real(prefix) not in writable and _present(prefix, _SELF_CONTAINED):
        return [prefix]
    if within(real(prefix), writable):
        return [programs]
    if prefix.name == ".local":
        return [programs, *_present(prefix, ["lib"])]  # Its `share` is every application's data.
    parts: tuple[str, ...] = _CODE
    if _present(prefix, ["shims"]):
        parts += _VERSION_MANAGER
    if _present(prefix, ["Cellar"]):
        parts += _HOMEBREW
    return [programs, *_present(prefix, parts)]


def _behind_link(target: Path, writable: Sequence[Path]) -> list[Path]:
    if target.parent.name == "bin" and not within(target, writable):
        return _installation(target.parent, writable)
    return [target] if os.path.isfile(target) else []  # noqa: PTH113


def _link_targets(folder: Path, writable: Sequence[Path]) -> Iterator[Path]:
    """Where the links in a folder of programs lead, step by step, as pipx and venvs make them."""
    if _is_system(folder, writable) and not within(folder, [Path("/usr/local")]):
        return
    with suppress(OSError), os.scandir(folder) as entries:
        for link in [Path(entry) for entry in entries if entry.is_symlink()]:
            with suppress(OSError):  # The chain ends at the first step that is not a link.
                for _ in range(MAX_LINKS):
                    link = Path(os.path.normpath(link.parent / link.readlink()))
                    yield link


def _present(folder: Path, names: Iterable[str]) -> list[Path]:
    return [folder / name for name in names if os.access(folder / name, os.F_OK)]


def _openable(paths: Iterable[Path], writable: Sequence[Path]) -> list[Path]:
    return [path for path in paths if not _is_system(path, writable) and not _holds_home(path)]


def _is_system(path: Path, writable: Sequence[Path]) -> bool:
    """Whether commands can read the path already. A workspace such as `/usr/src/app` is not so."""
    return within(path, SYSTEM) and not within(path, writable)


def _holds_home(path: Path) -> bool:
    return within(real(Path.home()), [real(path)])
