"""Every flag, in dataclasses that Cyclopts fills from the command line or the config file.

A field is a flag and a key of the config file: `allow_host` is `--allow-host` and `allow-host`.
It is None where a source does not state it, so that each source is a partial record. Whoever uses
a value supplies its default.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

from cyclopts import Group, Parameter, Token

from connector_codex.cli.config import values
from connector_codex.cli.config.values import HostAndPort, absolute
from connector_codex.settings import (
    DEFAULT_NAME,
    ApprovalMode,
    CodexSettings,
    ForgeKind,
    ForgeSettings,
    Limits,
    WorkspaceMode,
    spell_size,
)

NOT_A_FLAG = "\0"
"""A prefix that keeps Cyclopts from taking a word for a flag. No real argument can hold a NUL."""

_OWN = Group.create_ordered("Options")
_PEER = Group.create_ordered("Which peer")
_HOSTING = Group.create_ordered("Hosting")
_MESH = Group.create_ordered("Mesh")
_CARD = Group.create_ordered("Identity")
_SANDBOX = Group.create_ordered("Sandbox")
_FORGE = Group.create_ordered("Pull requests")
_CODEX = Group.create_ordered("Codex")
_TRUST = Group.create_ordered("Who may ask")
_LIMITS = Group.create_ordered("Limits and logs")


class LogFormat(StrEnum):
    CONSOLE = "console"
    JSON = "json"


def converter(parse: Callable[[str], object] = str) -> Callable[[Any, Sequence[Token]], object]:
    """Adapt a function from `values` to Cyclopts, for a single flag or a repeatable one."""

    def convert(hint: Any, tokens: Sequence[Token]) -> object:
        parsed = [parse(_path_in(each) if parse is absolute else _text_in(each)) for each in tokens]
        return parsed if get_origin(hint) is list else parsed[-1]

    return convert


def _text_in(token: Token) -> str:
    return token.value.removeprefix(NOT_A_FLAG)


def _path_in(token: Token) -> str:
    """Start a relative path in the config file at that file, and not at the current folder."""
    text = _text_in(token)
    if token.source == "cli" or not text.strip() or text.startswith("~"):
        return text
    return str(Path(token.source).parent / text)


def _flag(
    group: Group,
    metavar: str,
    help: str,
    parse: Callable[[str], object] = str,
    default: object = None,
) -> Parameter:
    return Parameter(
        group=group,
        metavar=metavar,
        help=help,
        converter=converter(parse),
        n_tokens=1,
        accepts_keys=False,
        show_default=False if default is None else str(default),
    )


def _choice(group: Group, help: str, default: str) -> Parameter:
    return Parameter(group=group, help=help, show_default=default)


def _switch(group: Group, help: str, negative: str | None = None) -> Parameter:
    return Parameter(group=group, help=help, negative=negative or ())


Json = Annotated[bool | None, _switch(_OWN, "Print JSON.")]
Since = Annotated[float | None, _flag(_OWN, "AGE", "How far back: 12h, 30d.", values.age, "7d")]
OwnName = Annotated[str | None, _flag(_OWN, "TEXT", "Your display name.", default="your login")]
Conversation = Annotated[
    str | None, _flag(_OWN, "NAME", "A lasting conversation of that name.", values.conversation)
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Flags:
    config: Annotated[
        Path | None, _flag(_OWN, "FILE", "A TOML file whose keys are flags.", absolute)
    ] = None


# Groups of flags. The keys at the top of the config file fill these, for every command.


@dataclass(frozen=True, kw_only=True)
class MeshFlags(Flags):
    server: Annotated[
        str | None, _flag(_MESH, "URL", "The broker; several are split by commas.", values.servers)
    ] = None
    space: Annotated[str | None, _flag(_MESH, "NAME", "The space.", default="main")] = None
    link: Annotated[
        str | None,
        _flag(
            _MESH,
            "LINK",
            "An invitation or join link. COTAL_LINK keeps it out of `ps`.",
            values.link,
        ),
    ] = None
    creds: Annotated[Path | None, _flag(_MESH, "FILE", "NATS credentials.", absolute)] = None


@dataclass(frozen=True, kw_only=True)
class HostingFlags(Flags):
    headless: Annotated[
        bool | None, _switch(_HOSTING, "Serve until stopped, with no chat.", "--no-headless")
    ] = None
    listen: Annotated[
        HostAndPort | None,
        _flag(_HOSTING, "HOST:PORT", "Let other machines join here.", values.host_and_port),
    ] = None
    tls_cert: Annotated[
        Path | None,
        _flag(_HOSTING, "FILE", "A PEM chain to use in place of a pinned key.", absolute),
    ] = None
    tls_key: Annotated[
        Path | None, _flag(_HOSTING, "FILE", "Its key, if that is not in the same file.", absolute)
    ] = None


@dataclass(frozen=True, kw_only=True)
class CardFlags(Flags):
    name: Annotated[
        str | None, _flag(_CARD, "TEXT", "Display name.", values.display_name, DEFAULT_NAME)
    ] = None
    role: Annotated[str | None, _flag(_CARD, "NAME", "Take this role's anycasts.", values.role)] = (
        None
    )
    channel: Annotated[
        list[str] | None, _flag(_CARD, "NAME", "Read this channel. Repeatable.", values.channels)
    ] = None
    agent_file: Annotated[
        Path | None, _flag(_CARD, "FILE", "A persona: card, channels, instructions.", absolute)
    ] = None


@dataclass(frozen=True, kw_only=True)
class CodexFlags(Flags):
    workspace: Annotated[
        Path | None, _flag(_SANDBOX, "DIR", "Where Codex works.", absolute, "the current folder")
    ] = None
    workspace_mode: Annotated[
        WorkspaceMode | None,
        _choice(
            _SANDBOX,
            "With copy each conversation has its own, with isolated a copy of what is committed, "
            "and with shared the edits go into your folder before each answer.",
            WorkspaceMode.COPY.value,
        ),
    ] = None
    base: Annotated[
        str | None, _flag(_SANDBOX, "REF", "What new tasks build on.", default="the current branch")
    ] = None
    allow_ref: Annotated[
        list[str] | None,
        _flag(_SANDBOX, "PATTERN", "Open these branches and tags to senders too. Repeatable."),
    ] = None
    remote: Annotated[
        str | None, _flag(_SANDBOX, "NAME", "Start tasks from this git remote, and push to it.")
    ] = None
    allow_ci_changes: Annotated[
        bool | None,
        _switch(_SANDBOX, "Push changes to CI workflows too.", "--no-allow-ci-changes"),
    ] = None
    include: Annotated[
        list[Path] | None,
        _flag(_SANDBOX, "PATH", "Copy this too, though git ignores it. Repeatable.", absolute),
    ] = None
    allow_host: Annotated[
        list[str] | None,
        _flag(_SANDBOX, "HOST[:PORT]", "Let commands reach it. Repeatable.", values.host),
    ] = None
    network: Annotated[
        bool | None, _switch(_SANDBOX, "Let commands use the whole network.", "--no-network")
    ] = None
    caches: Annotated[
        bool | None,
        _switch(
            _SANDBOX,
            "Share your download caches. It is on for `up` without --listen.",
            "--no-caches",
        ),
    ] = None
    max_disk: Annotated[
        int | None,
        _flag(
            _SANDBOX,
            "SIZE",
            "What a conversation may add.",
            values.size,
            spell_size(CodexSettings.max_disk),
        ),
    ] = None
    max_memory: Annotated[
        int | None,
        _flag(
            _SANDBOX,
            "SIZE",
            "For a conversation's commands.",
            values.size,
            spell_size(CodexSettings.max_memory),
        ),
    ] = None
    max_total_memory: Annotated[
        int | None,
        _flag(_SANDBOX, "SIZE", "For all conversations.", values.size, "3/4 of the machine's"),
    ] = None
    allow_read: Annotated[
        list[Path] | None, _flag(_SANDBOX, "PATH", "Let commands read it. Repeatable.", absolute)
    ] = None
    allow_write: Annotated[
        list[Path] | None, _flag(_SANDBOX, "PATH", "Let commands write it. Repeatable.", absolute)
    ] = None
    protect: Annotated[
        list[Path] | None,
        _flag(_SANDBOX, "PATH", "Let no sender's work change this. Repeatable.", absolute),
    ] = None
    env: Annotated[
        list[str] | None, _flag(_SANDBOX, "NAME", "Let commands see this variable. Repeatable.")
    ] = None
    state_dir: Annotated[
        Path | None, _flag(_CODEX, "DIR", "Journal, identity and Codex's private home.", absolute)
    ] = None
    codex_bin: Annotated[Path | None, _flag(_CODEX, "FILE", "The Codex to run.", absolute)] = None
    codex_home: Annotated[
        Path | None, _flag(_CODEX, "DIR", "Your profile: login, model.", absolute, "~/.codex")
    ] = None
    profile: Annotated[
        str | None, _flag(_CODEX, "NAME", "Lay NAME.config.toml over config.toml, as Codex does.")
    ] = None
    model: Annotated[str | None, _flag(_CODEX, "NAME", "Replaces the profile's model.")] = None
    effort: Annotated[
        str | None, _flag(_CODEX, "LEVEL", "Reasoning effort, such as low or high.")
    ] = None
    opt: Annotated[
        list[str] | None, _flag(_CODEX, "KEY=VALUE", "A model or provider setting. Repeatable.")
    ] = None
    hooks: Annotated[Path | None, _flag(_CODEX, "FILE", "A hooks.json to trust.", absolute)] = None
    skills: Annotated[
        list[Path] | None, _flag(_CODEX, "DIR", "Offer the skills in it too. Repeatable.", absolute)
    ] = None


@dataclass(frozen=True, kw_only=True)
class ForgeFlags(Flags):
    forge: Annotated[
        ForgeKind | None,
        _choice(_FORGE, "Open and follow pull requests, with COTAL_FORGE_TOKEN.", "none"),
    ] = None
    forge_url: Annotated[
        str | None, _flag(_FORGE, "URL", "Its address.", values.site, "that of the remote")
    ] = None
    forge_poll: Annotated[
        float | None,
        _flag(
            _FORGE,
            "DURATION",
            "How often to look at it. A bare number is seconds.",
            values.poll,
            f"{ForgeSettings.poll:g}s",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class TrustFlags(Flags):
    allow_from: Annotated[
        list[str] | None,
        _flag(
            _TRUST,
            "ID",
            "Hear only this principal, owner or invited name. Repeatable.",
            values.sender,
        ),
    ] = None
    operator: Annotated[
        list[str] | None,
        _flag(_TRUST, "ID", "Who may approve. Repeatable.", values.sender),
    ] = None
    approvals: Annotated[
        ApprovalMode | None,
        _choice(_TRUST, "Ask an operator about an unlisted host, or a tool that writes.", "never"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class LimitFlags(Flags):
    max_turns: Annotated[
        int | None, _flag(_LIMITS, "N", "Turns at once.", values.positive, Limits.max_turns)
    ] = None
    turns_per_hour: Annotated[
        int | None,
        _flag(_LIMITS, "N", "Turns an hour in one scope.", values.positive, Limits.turns_per_hour),
    ] = None
    turn_timeout: Annotated[
        float | None,
        _flag(
            _LIMITS,
            "DURATION",
            "The longest turn: 90s, 45m, 2h. A bare number is minutes.",
            partial(values.duration, bare_unit="m"),
            f"{Limits.turn_timeout / 60:g}m",
        ),
    ] = None
    tokens_per_day: Annotated[
        int | None,
        _flag(_LIMITS, "N", "For the whole peer, such as 20M. Days are UTC.", values.tokens),
    ] = None
    sender_tokens_per_day: Annotated[
        int | None, _flag(_LIMITS, "N", "For each sender.", values.tokens)
    ] = None
    allow_model: Annotated[
        list[str] | None,
        _flag(_LIMITS, "NAME", "Let senders choose only this model. Repeatable.", values.word),
    ] = None
    allow_effort: Annotated[
        list[str] | None,
        _flag(_LIMITS, "LEVEL", "Let senders choose only this effort. Repeatable.", values.word),
    ] = None
    prune_older_than: Annotated[
        float | None,
        _flag(_LIMITS, "AGE", "Run `prune` daily with this age, such as 90d.", values.age),
    ] = None
    events: Annotated[
        bool | None,
        _switch(_MESH, "Show work on Cotal's dashboard, and let editors in.", "--no-events"),
    ] = None
    log_format: Annotated[
        LogFormat | None, _choice(_LIMITS, "How to log.", "console on a terminal")
    ] = None


@dataclass(frozen=True, kw_only=True)
class WhichPeerFlags(Flags):
    name: Annotated[
        str | None, _flag(_PEER, "TEXT", "Its name.", default="the peer that ran here")
    ] = None
    state_dir: Annotated[Path | None, _flag(_PEER, "DIR", "Its state folder.", absolute)] = None


SHARED_GROUPS = (
    MeshFlags,
    HostingFlags,
    CardFlags,
    CodexFlags,
    ForgeFlags,
    TrustFlags,
    LimitFlags,
    WhichPeerFlags,
)


# The flags of each command. Its table in the config file fills these.


@dataclass(frozen=True, kw_only=True)
class PeerFlags(CardFlags, CodexFlags, ForgeFlags, LimitFlags):
    """What `up` and `join` have in common."""


@dataclass(frozen=True, kw_only=True)
class UpFlags(PeerFlags, HostingFlags, TrustFlags):
    pass


@dataclass(frozen=True, kw_only=True)
class JoinFlags(PeerFlags, MeshFlags, TrustFlags):
    pass


@dataclass(frozen=True, kw_only=True)
class DoctorFlags(JoinFlags):
    json: Json = None


@dataclass(frozen=True, kw_only=True)
class ChatFlags(MeshFlags):
    to: Annotated[
        str | None, _flag(_OWN, "WHOM", "A name, #CHANNEL or role:ROLE.", default=DEFAULT_NAME)
    ] = None
    channel: Annotated[list[str] | None, _flag(_OWN, "NAME", "Read this channel. Repeatable.")] = (
        None
    )
    conversation: Conversation = None
    name: OwnName = None


@dataclass(frozen=True, kw_only=True)
class AskFlags(MeshFlags):
    to: Annotated[
        str | None, _flag(_OWN, "WHOM", "A name, #CHANNEL or role:ROLE.", default=DEFAULT_NAME)
    ] = None
    conversation: Conversation = None
    new: Annotated[bool | None, _switch(_OWN, "Ask in a conversation of its own.")] = None
    from_: Annotated[
        str | None,
        _flag(
            _OWN, "REF", "Start the conversation afresh, on this branch, tag or commit.", values.ref
        ),
    ] = None
    image: Annotated[
        list[Path] | None,
        _flag(_OWN, "FILE", "Show it a PNG, JPEG, GIF or WebP. Repeatable.", absolute),
    ] = None
    file: Annotated[
        list[Path] | None, _flag(_OWN, "FILE", "Put a file in its sandbox. Repeatable.", absolute)
    ] = None
    out: Annotated[
        Path | None, _flag(_OWN, "DIR", "Save the files that the answer links here.", absolute)
    ] = None
    commit: Annotated[
        str | None, _flag(_OWN, "MESSAGE", "Put the work on a branch if the turn succeeds.")
    ] = None
    pr: Annotated[bool | None, _switch(_OWN, "Open a pull request if the turn succeeds.")] = None
    output_schema: Annotated[
        Path | None,
        _flag(_OWN, "FILE", "Print JSON that fits this JSON Schema, or fail.", absolute),
    ] = None
    model: Annotated[
        str | None, _flag(_OWN, "NAME", "This conversation's model, from now on.", values.word)
    ] = None
    effort: Annotated[
        str | None, _flag(_OWN, "LEVEL", "Its reasoning effort, likewise.", values.word)
    ] = None
    timeout: Annotated[
        float | None,
        _flag(
            _OWN,
            "DURATION",
            "How long to wait: 90s, 45m, 2h. A bare number is seconds.",
            partial(values.duration, bare_unit="s"),
            "1h",
        ),
    ] = None
    last: Annotated[
        bool | None, _switch(_OWN, "Print the latest ask's answer, waiting if need be.")
    ] = None
    name: OwnName = None
    json: Json = None


@dataclass(frozen=True, kw_only=True)
class WhoFlags(MeshFlags):
    json: Json = None


@dataclass(frozen=True, kw_only=True)
class StatusFlags(WhichPeerFlags):
    json: Json = None


@dataclass(frozen=True, kw_only=True)
class ApplyFlags(WhichPeerFlags):
    protect: Annotated[
        list[Path] | None,
        _flag(_OWN, "PATH", "Spare this too, besides what the peer does. Repeatable.", absolute),
    ] = None


@dataclass(frozen=True, kw_only=True)
class HistoryFlags(WhichPeerFlags):
    since: Since = None
    json: Json = None


@dataclass(frozen=True, kw_only=True)
class UsageFlags(HistoryFlags):
    by: Annotated[
        Literal["person", "scope", "model", "day"] | None,
        _choice(_OWN, "What to add up by.", "person"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class PruneFlags(WhichPeerFlags):
    older_than: Annotated[
        float | None, _flag(_OWN, "AGE", "How long idle, such as 90d.", values.age)
    ] = None
    dry_run: Annotated[bool | None, _switch(_OWN, "Only say what would go.")] = None


@dataclass(frozen=True, kw_only=True)
class InviteFlags(WhichPeerFlags):
    reusable: Annotated[
        bool | None, _switch(_OWN, "Let any number of machines use it, for CI.")
    ] = None
    role: Annotated[
        str | None, _flag(_OWN, "NAME", "Let its peer take this role's anycasts.", values.role)
    ] = None
    adopt: Annotated[
        str | None,
        _flag(_OWN, "WHO", "Take over the conversations of this earlier name or principal."),
    ] = None
    address: Annotated[
        HostAndPort | None,
        _flag(_OWN, "HOST:PORT", "What they dial.", values.host_and_port, "that of --listen"),
    ] = None


COMMAND_FLAGS: dict[str, type[Flags]] = {
    "up": UpFlags,
    "join": JoinFlags,
    "chat": ChatFlags,
    "ask": AskFlags,
    "who": WhoFlags,
    "status": StatusFlags,
    "apply": ApplyFlags,
    "doctor": DoctorFlags,
    "login": JoinFlags,
    "watch": WhichPeerFlags,
    "cancel": WhichPeerFlags,
    "attach": WhichPeerFlags,
    "history": HistoryFlags,
    "usage": UsageFlags,
    "prune": PruneFlags,
    "invite": InviteFlags,
    "revoke": WhichPeerFlags,
    "people": StatusFlags,
}

COMMON = Parameter(negative=(), allow_repeating=True, json_list=False)
"""How all flags are read: no `--no-` form unless one is declared, and the last of a repeat wins."""
