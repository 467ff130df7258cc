"""Where a copy is, what it shares with other copies, and how a sandbox is given all of it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from connector_codex.errors import SetupError
from connector_codex.runtime.faults import writing
from connector_codex.runtime.sandbox.overlay import MountNamespace
from connector_codex.runtime.sandbox.plan import Mount
from connector_codex.runtime.sandbox.policy import Policy
from connector_codex.runtime.workspace.objects import CommitId
from connector_codex.runtime.workspace.task import ScopePaths
from connector_codex.state import write_whole
from connector_codex.system.processes import Invocation

MAX_WORK = 512 * 2**20
"""Bytes of changed files. They are copied to be compared, where no scope's limit counts them."""
PATIENCE = 300
"""Seconds. A sender can make the copy's git wait for ever, as with a pipe in a file's place."""


class Unreadable(SetupError):
    """The copy is in a state that only the model can mend."""


class AsCopied(BaseModel, frozen=True, defer_build=True):
    """One ignored path as the copy got it."""

    digest: str
    """Of the part that is in the copy's own folder."""
    packages: dict[str, str]


class Storage(BaseModel, frozen=True, defer_build=True):
    """What a copy does not hold itself. A copy of a small project holds everything."""

    layer: str | None = None
    """The name of the layer beneath it."""
    history: CommitId | None = None
    """The commit whose shared history it reads."""
    history_at: str = ""
    """The path by which its `.git` names that, which stays the same if the state folder moves."""
    ignored: dict[str, AsCopied] = {}
    once_ignored: dict[str, str] = {}
    """The entries of files that git ignored until a move. Unchanged and unstaged, none is work."""
    refs: str = ""
    """A digest of the refs with which its `.git` was made."""
    is_unseen: bool = False
    """Whether no sandbox has shown it yet, as with a spare. It is then kept as good as new."""


def read_storage(paths: ScopePaths) -> Storage:
    try:
        return Storage.model_validate_json((paths.records / "files/storage.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return Storage()


class CopyFolder:
    def __init__(self, paths: ScopePaths, policy: Policy) -> None:
        self.scope = paths.scope
        self.root = paths.copy
        """The copy's own files. While it is being made, this is a temporary folder."""
        self.notes = paths.records / "files"
        """Our index of the copy, our ignore rules for it, and its `Storage`."""
        self.namespace: MountNamespace | None = None
        """Where `root` shows the layer as well. While there is one, every write goes through it."""
        self.history_mounts: Sequence[Mount] = ()
        self.mount = policy.launcher.mount
        self._paths = paths
        self._policy = policy

    @property
    def storage(self) -> Storage:
        return read_storage(self._paths)

    @storage.setter
    def storage(self, storage: Storage) -> None:
        with writing(self.notes):
            write_whole(self.notes / "storage.json", storage.model_dump_json(), durably=True)

    @property
    def view(self) -> Path:
        """Where this process can read the copy as its commands see it."""
        return self.namespace.view_of(self.root) if self.namespace else self.root

    def confining(
        self, mounts: Sequence[Mount], max_file: int | None
    ) -> Callable[[Invocation], AbstractContextManager[Invocation]]:
        return partial(self._policy.confine, mounts, max_file, namespace=self.namespace)

    def unmount(self) -> None:
        if self.namespace:
            self.namespace.close()
        self.namespace = None

    __del__ = unmount
