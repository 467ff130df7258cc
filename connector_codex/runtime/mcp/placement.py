"""Where a listed server runs and from which files: never from those that a sender can change."""

import os
import re
import shutil
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.runtime.config import secrets
from connector_codex.runtime.config.files import table
from connector_codex.runtime.config.machine_config import FOLDER, MachineConfig
from connector_codex.runtime.git import Git
from connector_codex.runtime.mcp.listing import Listing, read_listings
from connector_codex.runtime.workspace import top_of
from connector_codex.settings import CodexSettings, WorkspaceMode
from connector_codex.system.paths import joined, links_on_the_way, real, search_path, within
from connector_codex.system.processes import Invocation

_SCRIPT = re.compile(r".*\.(py[cz]?|sh|[cm]?[jt]s|rb|php|jar)")
_WORD = re.compile(r"""[^\s=:,;&|<>()'"]+""")
_BEFORE_CODE = {"cd", "-C", "--directory", "--project", "--prefix", "--cwd", "--from"}
"""Shells, and runners such as uv and npm, take the next word for the folder to run from."""
_INHERITED = ("HOME", "LOGNAME", "SHELL", "USER", "LANG", "LC_ALL", "TERM", "TMPDIR", "TZ")
_CERTIFICATES = (
    *("CODEX_CA_CERTIFICATE", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "PIP_CERT"),
    *("CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO"),
    *("BUNDLE_SSL_CA_CERT", "npm_config_cafile", "NPM_CONFIG_CAFILE"),
)
"""The variables that name a company's certificate authorities. Codex gives them to each server."""


@dataclass(frozen=True, repr=False)
class Server:
    name: str
    listing: Listing
    command: Invocation | None = None
    """What starts the server. One that is reached by HTTP has none."""

    @property
    def files(self) -> list[Path]:
        """The files that the server is run from, or that its arguments and variables name."""
        if not self.command:
            return []
        told = _paths(self.command, _argument_words(self.listing))
        told += map(Path, _certificates().values())
        return [Path(self.command.argv[0]), *filter(os.path.isfile, told)]

    @property
    def secret_files(self) -> list[Path]:
        """The files named by the likes of GOOGLE_APPLICATION_CREDENTIALS or `--env-file`."""
        if not self.command:
            return []
        named = self.listing.named_values
        told = [v for name, v in named if secrets.is_secret_name(name) or name == "--env-file"]
        return [*filter(os.path.isfile, _paths(self.command, told))]


def place_servers(settings: CodexSettings) -> list[Server]:
    if not (listings := read_listings(settings)):
        return []
    folder = real(settings.workspace)
    project = top_of(folder, Git.find(outside=folder))
    machine = table(MachineConfig.read().switched_off(), "mcp_servers")
    for name, listing in listings.items():
        if name in machine:
            raise SetupError(
                f"{FOLDER} has an MCP server named {name} too, which stays switched off",
                f"Give yours another name in {settings.config_file}.",
            )
        for variable in settings.env:
            if any(secret in os.environ.get(variable, "") for secret in listing.secrets):
                raise SetupError(
                    f"--env {variable} would show commands a secret of the MCP server {name}",
                    "Take it out of --env.",
                )
    return [_place(name, listing, settings, project) for name, listing in listings.items()]


def _place(name: str, listing: Listing, settings: CodexSettings, project: Path) -> Server:
    if not listing.command:
        return Server(name, listing)
    written = [*map(real, settings.allow_write)]
    if settings.workspace_mode is WorkspaceMode.SHARED:  # Work arrives there with no review.
        written.append(project)
    # Work on a copy reaches the project too, by `apply` or a merge.
    changed = [project, *written]

    beside = settings.config_file.parent if settings.config_file else Path.home()
    cwd = (
        beside / _expanded(listing.cwd) if listing.cwd else real(settings.state_dir) / "mcp" / name
    )
    search = joined(entry for entry in search_path() if not _leads_into(entry, changed))
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    env = inherited | _certificates() | {"PATH": search} | listing.environment
    program = _expanded(listing.command)
    found = str(cwd / program) if "/" in program else shutil.which(program, path=env["PATH"])
    argv = [found or shutil.which(program) or program, *listing.args]
    command = Invocation(argv, env, cwd, tethered=True)

    lists = [value for key, value in env.items() if key.endswith("PATH")]
    told = _paths(command, _argument_words(listing))
    code = [
        *(cwd, cwd / command.argv[0]),
        *_paths(command, _folders_of_code(listing)),
        *_paths(command, [entry for value in lists for entry in value.split(os.pathsep)]),
        *(path for path in told if _is_code(path)),
    ]
    unsafe = [path for path in code if _leads_into(path, changed)]
    unsafe += [path for path in told if _leads_into(path, written)]
    if unsafe:
        raise SetupError(
            f"The MCP server {name} runs outside the sandbox, and senders can change {unsafe[0]}",
            "Install it, and keep its `cwd` and files, outside the project and --allow-write.",
        )
    return Server(name, listing, command)


def _certificates() -> dict[str, str]:
    """Return those that are set, with full paths, since a server starts in another folder."""
    named = {name: os.environ.get(name) for name in _CERTIFICATES}
    return {name: str(Path(value).absolute()) for name, value in named.items() if value}


def _argument_words(listing: Listing) -> list[str]:
    """List each value whole and then in words, since it may be a shell's line or a list."""
    values = [value for _, value in listing.named_values]
    return [*values, *_WORD.findall(" ".join(values))]


def _folders_of_code(listing: Listing) -> list[str]:
    pairs = [*listing.named_values, *pairwise(_WORD.findall(" ".join(listing.args)))]
    return [word for before, word in pairs if before in _BEFORE_CODE]


def _paths(command: Invocation, words: list[str]) -> list[Path]:
    """What each word would mean if it were a path."""
    return [command.cwd / _expanded(os.path.expandvars(word)) for word in words if word]


def _expanded(word: str) -> str:
    return os.path.expanduser(word)  # noqa: PTH111 - `Path`'s raises on `~nobody`.


def _is_code(path: Path) -> bool:
    is_program = os.path.isfile(path) and os.access(path, os.X_OK)  # noqa: PTH113
    return is_program or bool(_SCRIPT.fullmatch(path.name))


def _leads_into(path: Path, folders: list[Path]) -> bool:
    return any(within(step, folders) for step in (real(path), *links_on_the_way(path)))
