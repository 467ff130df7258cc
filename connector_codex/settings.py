"""What a peer runs with, once flags, variables and files have been reconciled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from mesh import Access, Member  # `--help` shows defaults from here, and loads no mesh.

DEFAULT_NAME = "codex"
FORGE_TOKEN = "COTAL_FORGE_TOKEN"
"""The variable that holds the forge's token. Neither Codex nor a sandbox gets it."""
SIZE_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def spell_size(size: int) -> str:
    unit = max(
        (unit for unit in SIZE_UNITS if SIZE_UNITS[unit] <= size),
        key=SIZE_UNITS.__getitem__,
        default="K",
    )
    return f"{size / SIZE_UNITS[unit]:.4g} {unit}B"


class WorkspaceMode(StrEnum):
    COPY = "copy"
    ISOLATED = "isolated"
    SHARED = "shared"
    READ_ONLY = "read-only"


class ApprovalMode(StrEnum):
    NEVER = "never"
    ASK = "ask"


class ForgeKind(StrEnum):
    GITHUB = "github"
    GITEA = "gitea"


class EventPlaneMode(StrEnum):
    OFF = "off"
    ON = "on"
    REQUIRED = "required"


@dataclass(frozen=True, kw_only=True)
class CodexSettings:
    """Which Codex runs, on whose account, and what it may touch. Paths are absolute."""

    state_dir: Path
    workspace: Path
    workspace_given: bool = False
    """Whether `--workspace` named it. If not, a saved thread stays in its own folder."""
    workspace_mode: WorkspaceMode = WorkspaceMode.COPY
    base: str | None = None
    """The ref that every new task builds on, in place of the branch that is checked out."""
    allow_refs: tuple[str, ...] = ()
    """Patterns for more refs that senders may read, and start a task from."""
    remote: str | None = None
    """The git remote that tasks start from, and that `/commit` pushes to."""
    allow_ci_changes: bool = False
    """Whether a change to a CI workflow may be pushed."""
    include: tuple[Path, ...] = ()
    """Paths that git ignores, and that each copy gets all the same."""
    codex_bin: Path | None = None
    codex_home: Path
    profile: str | None = None
    """Lays `NAME.config.toml` in `codex_home` over its `config.toml`."""
    model: str | None = None
    effort: str | None = None
    options: tuple[str, ...] = ()
    """`--opt` values as typed: `KEY=VALUE`."""
    hooks: Path | None = None
    skills: tuple[Path, ...] = ()
    """The operator's own folders of skills."""
    config_file: Path | None = None
    mcp_servers: Mapping[str, object] = field(default_factory=dict, repr=False)
    """The `[mcp_servers]` tables of the config file, as written."""
    env: tuple[str, ...] = ()
    network: bool = False
    allow_hosts: tuple[str, ...] = ()
    """Each is a `Destination`, as that spells itself."""
    caches: bool = False
    """Whether commands get the operator's download caches, for the tools that the project uses."""
    has_guests: Callable[[], bool] | None = field(default=None, compare=False, repr=False)
    """Where `caches` is only the default, this tells whether someone has been invited since."""
    allow_read: tuple[Path, ...] = ()
    allow_write: tuple[Path, ...] = ()
    approvals: ApprovalMode = ApprovalMode.NEVER
    max_disk: int = 10 * 2**30
    """Bytes that a scope may add to its copy, HOME and /tmp."""
    max_memory: int = 4 * 2**30
    max_total_memory: int | None = None
    """Bytes for all scopes together. None is three quarters of the machine's."""
    max_sandboxes: int = 32
    secrets: tuple[Path, ...] = ()
    """Files that no command may read, such as the mesh credentials."""
    trusted: tuple[Path, ...] = ()
    """Files that no command may change, such as the agent file and the bearer command."""
    stand_in_url: str | None = None
    """The stand-in model's address, which replaces the profile's account and model."""

    @property
    def is_offline(self) -> bool:
        """Whether commands can reach no host, not even by an operator's approval."""
        return not (self.network or self.allow_hosts or self.approvals is ApprovalMode.ASK)


@dataclass(frozen=True, kw_only=True)
class ForgeSettings:
    """The forge that hosts the remote, on which the peer opens and follows pull requests."""

    kind: ForgeKind
    token: str = field(repr=False)
    url: str | None = None
    """Its address, where that does not follow from the remote's."""
    poll: float = 30
    """The seconds between looks at it."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_turns: int = 8
    turns_per_hour: int = 300
    turn_timeout: float = 3600
    """The seconds that one turn may take."""
    tokens_per_day: int | None = None
    sender_tokens_per_day: int | None = None
    prune_after: float | None = None
    """Seconds for which an idle conversation is kept. None is for ever."""
    models: tuple[str, ...] = ()
    """The models that a sender may choose, besides the peer's own. Empty allows any."""
    efforts: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Timing:
    """How long the host waits, in seconds. No flag sets these."""

    retries: tuple[float, ...] = (2, 5)
    """The waits between attempts after a passing fault. There is one more attempt than waits."""
    account_retry: float = 5
    """The wait before trying again after a login fault or usage limit. It doubles."""
    relaunch: float = 0.5
    """The wait before starting a Codex that keeps dying. It doubles."""
    ping: float = 15
    """The time between checks that Codex still answers."""
    stop: float = 15
    """The time for an interrupted turn to end, before Codex is restarted."""
    slot_notice: float = 5
    """The wait before telling a sender that their request is waiting."""
    progress: float = 60
    """The time between progress notes."""
    decision: float = 600
    """The wait for an approval, or the answer to a question."""
    pause: float = 600
    """The silence after which a paused scope answers again."""
    rest: float = 3
    """The wait after an editor's turn before other work is shown. An editor waits 2 s for more."""
    unload: float = 600
    """The idle time after which a scope is unloaded."""
    tidy: float = 3600
    """The time between rounds of upkeep, such as pruning the journal."""


class Invited(Protocol):
    """The people whom `up` has invited. They can change while the peer runs."""

    def principal_of(self, name: str) -> str | None: ...

    def is_removed(self, principal: str) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class Settings:
    access: "Access"
    member: "Member"
    codex: CodexSettings
    forge: ForgeSettings | None = None
    limits: Limits = Limits()
    timing: Timing = Timing()
    allow_from: frozenset[str] = frozenset()
    """The principals and `u_…` owners that are heard. Empty admits everyone on the mesh."""
    operators: frozenset[str] = frozenset()
    """The principals and `u_…` owners that may approve."""
    invited: Invited | None = None
    """With this, the two lists above can hold the names of invited people too."""
    persona: str = ""
    """The agent file's body."""
    quiet: frozenset[str] = frozenset()
    """Channels whose talk is not kept as context."""
    muted: frozenset[str] = frozenset()
    """Channels where even a mention is dropped."""
    events: EventPlaneMode = EventPlaneMode.OFF
    prompt: str | None = None
    """The prompt that the official launcher gave, which is the first turn."""
    backfill_floor: int = 0
    """Channel history up to this stream sequence is never replayed."""
