"""What commands must be able to read for the programs on PATH to work.

The folder above a `bin` often holds credentials too (`~/.cargo`, `~/.docker`, `~/.local`), so only
the parts of it that are known to hold code are opened.
"""

import base64
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from connector_codex.runtime.sandbox.tool_settings import chosen_for
from connector_codex.system.paths import (
    MAX_LINKS,
    joined,
    links_on_the_way,
    outermost,
    read_plain_file,
    real,
    within,
)

SYSTEM = tuple(map(Path, ("/usr", "/bin", "/lib", "/lib64", "/sbin", "/nix/store")))
"""The folders that a launcher opens to every command."""

_KERNEL = (Path("/proc"), Path("/dev"))
_CODE = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")
_VERSION_MANAGER = ("shims", "versions", "version", "installs", "plugins", "pyenv.d", "rbenv.d")
_HOMEBREW = ("Cellar", "opt", "Frameworks", "etc/ca-certificates", "etc/openssl@3")
_CONDA = ("conda-meta", "condabin", "ssl")
_SELF_CONTAINED = ("pyvenv.cfg", "go.env", "release", "bin/m2.conf", "conda-meta")
"""These mark a virtual or conda environment, Go, a JDK and Maven, which are code throughout."""
_MOVED_BY = {
    ".cache/": "XDG_CACHE_HOME",
    ".local/share/pnpm/": "PNPM_HOME",
    ".local/share/": "XDG_DATA_HOME",
    "go/": "GOPATH",
}
"""Folders in HOME, each with the variable that puts it elsewhere."""


@dataclass(frozen=True)
class ToolFolder:
    """A folder that a program keeps in the operator's HOME, and the parts of it that hold code."""

    program: str
    variable: str | None
    """The variable that moves the folder."""
    default: str
    parts: tuple[str, ...] = (".",)

    @property
    def root(self) -> Path:
        if self.variable and (chosen := chosen_for(self.variable)):
            return Path.home() / chosen
        for start, variable in _MOVED_BY.items():
            if self.default.startswith(start) and (moved := chosen_for(variable)):
                return Path.home() / moved.split(os.pathsep)[0] / self.default.removeprefix(start)
        return Path.home() / self.default

    @property
    def paths(self) -> list[Path]:
        return [path for path in _present(self.root, self.parts) if not _holds_home(path)]

    @property
    def environment(self) -> dict[str, str]:
        return {self.variable: str(self.root)} if self.variable else {}


_INSTALLED = (
    ToolFolder("pyenv", "PYENV_ROOT", ".pyenv", _VERSION_MANAGER),
    ToolFolder("rustup", "RUSTUP_HOME", ".rustup", ("toolchains", "settings.toml")),
    ToolFolder("uv", "UV_PYTHON_INSTALL_DIR", ".local/share/uv/python"),
    ToolFolder("corepack", "COREPACK_HOME", ".cache/node/corepack"),
    ToolFolder("node", None, ".local/share/pnpm/.tools"),
    ToolFolder("java", None, ".m2/wrapper/dists"),
    ToolFolder("java", None, ".gradle", ("wrapper/dists", "jdks")),
    ToolFolder("", "PLAYWRIGHT_BROWSERS_PATH", ".cache/ms-playwright"),
    ToolFolder("node", "PUPPETEER_CACHE_DIR", ".cache/puppeteer"),
    ToolFolder("node", "CYPRESS_CACHE_FOLDER", ".cache/Cypress"),
)
"""Where programs put the public tools and browsers that they install. Playwright is a library."""
_POETRY = ToolFolder("poetry", "POETRY_CACHE_DIR", ".cache/pypoetry")
_WITH_PROJECT_FILES = (
    ToolFolder("pipenv", "WORKON_HOME", ".local/share/virtualenvs"),
    ToolFolder("workon", "WORKON_HOME", ".virtualenvs"),
)
"""Folders of virtual environments that each name their project in a file `.project`."""

_SELECTORS = (
    *("JAVA_HOME", "PYENV_VERSION", "RUSTUP_TOOLCHAIN", "VIRTUAL_ENV"),
    *("CONDA_DEFAULT_ENV", "CONDA_PREFIX", "MAMBA_ROOT_PREFIX"),
)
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


def find_toolchains(search: Sequence[Path], *, writable: Sequence[Path]) -> Toolchains:
    """Find what the programs in the `search` folders need.

    `writable` holds the folders whose contents a sender may have arranged.
    """
    if (jdk := Path(os.environ.get("JAVA_HOME", ""))).is_absolute():
        search = [*search, jdk / "bin"]
    paths = [part for entry in search for part in _installation(entry, writable)]
    environment = {name: os.environ[name] for name in _SELECTORS if name in os.environ}
    trusted = {name: os.environ[name] for name in _AUTHORITIES if os.environ.get(name)}
    environment |= trusted
    paths += [path for path in map(Path, trusted.values()) if path.is_absolute()]
    for tool in _INSTALLED:
        if tool.paths and (not tool.program or shutil.which(tool.program, path=joined(search))):
            paths += tool.paths
            environment |= tool.environment
    paths = _openable(paths, writable)
    for entry in search:
        for target in _link_targets(entry, writable):
            if not within(target, paths) and not _is_system(target, writable):
                paths += _openable(_behind_link(target, writable), writable)
    # A tool that pipx installed runs on a Python that need not be on PATH.
    for venv in [path for path in paths if not within(real(path), writable)]:
        paths += interpreter_of(real(venv), untrusted=writable)
    return Toolchains(outermost(paths), environment)


def virtual_environment(folders: Iterable[Path]) -> Path | None:
    places = (folder / name for folder in folders for name in (".venv", "venv", "env", ".env"))
    return next((place for place in places if _present(place, ["pyvenv.cfg"])), None)


def environment_elsewhere(folders: Sequence[Path], *, trusts_files: bool) -> Path | None:
    """Find the Python environment that poetry, pipenv or conda keeps for one of these folders.

    Conda's is named only in a file of the project's, so it counts if no sender can write that.
    """
    for folder in folders:
        found = [*_poetrys(folder), *_naming(folder)]
        if trusts_files:
            found += _condas(folder)
        if usable := [place for place in found if _present(place, ["bin"])]:
            return usable[0]
    return None


def _poetrys(folder: Path) -> list[Path]:
    """Poetry's environments for a project. The one that `poetry env use` chose comes first."""
    digest = base64.urlsafe_b64encode(hashlib.sha256(bytes(folder)).digest()).decode()[:8]
    named = chosen_for("POETRY_VIRTUALENVS_PATH") or "{cache-dir}/virtualenvs"
    root = Path.home() / named.replace("{cache-dir}", str(_POETRY.root))
    choices = read_plain_file(real(root / "envs.toml"), 2**20)
    chosen = re.search(rf'-{digest}"?]\s*minor = "(.+)"', choices)
    found = sorted(root.glob(f"*-{digest}-py*"), key=os.path.getmtime, reverse=True)
    return [*(place for place in found if chosen and place.name.endswith(chosen[1])), *found]


def _naming(folder: Path) -> list[Path]:
    notes = (note for tool in _WITH_PROJECT_FILES for note in tool.root.glob("*/.project"))
    return [note.parent for note in notes if read_plain_file(real(note)) == str(folder)]


def _condas(folder: Path) -> list[Path]:
    text = "".join(read_plain_file(folder / f"environment.{end}") for end in ("yml", "yaml"))
    named = re.search(r"^name: *[\"']?([\w.-]+)", text, re.M)
    known = read_plain_file(real(Path.home() / ".conda/environments.txt")).splitlines()
    return [Path(place) for place in known if named and place.endswith(f"/envs/{named[1]}")]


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
    if programs.name not in ("bin", "sbin", "shims", "condabin") or _holds_home(prefix):
        return [programs]
    # Conda's base environment also holds the environments and downloads of every project.
    is_base = bool(_present(prefix, ["conda-meta"]) and _present(prefix, ["envs", "pkgs"]))
    if real(prefix) not in writable and _present(prefix, _SELF_CONTAINED) and not is_base:
        return [prefix]
    if within(real(prefix), writable):
        return [programs]
    if prefix.name == ".local":
        return [programs, *_present(prefix, ["lib"])]  # Its `share` is every application's data.
    parts: tuple[str, ...] = _CODE
    if _present(prefix, ["shims"]):
        parts += _VERSION_MANAGER
    if is_base:
        parts += _CONDA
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
