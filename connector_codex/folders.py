"""Where state and settings are when no flag says."""

import hashlib
import re
import secrets
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

if TYPE_CHECKING:
    from mesh import Access


def state_root() -> Path:
    return platformdirs.user_state_path("cotal-codex").resolve()


def config_root() -> Path:
    return platformdirs.user_config_path("cotal-codex")


def downloads() -> Path:
    """Return where a chat saves the files that come with answers."""
    return platformdirs.user_downloads_path() / "cotal-codex"


def peer_folder(access: "Access", name: str) -> Path:
    return state_root() / "peers" / label(name, access.space, *sorted(access.servers))


def launched_folder(access: "Access", name: str, workspace: Path) -> Path:
    key = label(name, access.space, *sorted(access.servers), str(workspace))
    return state_root() / "peers" / key


def up_folder(workspace: Path) -> Path:
    link = _up_link(workspace)
    return state_root() / "up" / (link.readlink() if link.is_symlink() else link).name


def hand_over_up_folder(old: Path, new: Path) -> None:
    """Give `new` the state folder of `old`, and keep a later project at `old` out of it.

    The folder is not renamed, because Codex finds a thread's history by its absolute path.
    """
    name = up_folder(old).name
    for workspace, target in ((new, name), (old, label(old.name, secrets.token_hex()))):
        (link := _up_link(workspace)).parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(f"../up/{target}")


def _up_link(workspace: Path) -> Path:
    return state_root() / "moved" / label(workspace.name, str(workspace))


def all_state_folders() -> list[Path]:
    """List the state folders that `join` and `up` have made with no `--state-dir`."""
    return sorted(path for kind in ("peers", "up") for path in state_root().glob(f"{kind}/*/"))


def label(readable: str, *rest: str) -> str:
    """Make a file name that a person can recognise, and that differs if any argument does."""
    digest = hashlib.sha256(repr((readable, *rest)).encode()).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', readable)[:32].strip('-')}-{digest[:12]}".lstrip("-")
