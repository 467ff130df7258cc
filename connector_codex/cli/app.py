"""The commands, with their help, and how a fault ends one.

Each command's work is in its module under `commands/`, which is imported only when it runs. So
`--help` loads neither the mesh nor the host, and no command waits for another's libraries.
"""

import io
import logging
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, NoReturn

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

from connector_codex.cli.config import values
from connector_codex.cli.config.file import keys_of
from connector_codex.cli.config.flags import (
    COMMAND_FLAGS,
    COMMON,
    NOT_A_FLAG,
    ApplyFlags,
    AskFlags,
    ChatFlags,
    DoctorFlags,
    HistoryFlags,
    InviteFlags,
    JoinFlags,
    PruneFlags,
    StatusFlags,
    UpFlags,
    UsageFlags,
    WhichPeerFlags,
    WhoFlags,
    converter,
)
from connector_codex.cli.config.sources import with_config_file
from connector_codex.cli.exits import ExitCode, fail, flushing_stdout
from connector_codex.commands import split_command
from connector_codex.errors import SetupError, first_of

_SCOPE = Parameter(help="A person's name, a #CHANNEL or a scope's id.", converter=converter())
Scope = Annotated[str | None, _SCOPE]
Person = Annotated[str, Parameter(help="Their name.", converter=converter(values.invited_name))]


def _examples(*lines: str) -> str:
    return "Examples:\n\n" + "  \n".join(f"`cotal-codex {line}`" for line in lines)


def _version() -> str:
    from importlib import metadata

    return f"cotal-codex {metadata.version('cotal-codex')}"


app = App(
    name="cotal-codex",
    help="An OpenAI Codex teammate for a Cotal mesh. Start with `up`.",
    help_epilogue=_examples(
        "up",
        'ask "Why does the build fail?"',
        "join --server nats://mesh.example:4222 --creds codex.creds",
    ),
    version=_version,
    version_flags=["--version", "-V"],
    version_format="plaintext",
    default_parameter=COMMON,
)
app.register_install_completion_command()


@app.command(help_epilogue=_examples("up", "up --headless --listen 0.0.0.0:4222"))
def up(*, flags: UpFlags = UpFlags()) -> ExitCode | None:
    """Start a local mesh, a peer, and a chat with that peer.

    With no Codex login a stand-in model answers: it runs a line that starts with `!` in the
    sandbox and echoes the rest. `--headless` needs a login.
    """
    from connector_codex.cli.commands.up import run

    return run(with_config_file("up", flags))


@app.command(
    help_epilogue=_examples(
        "join --link cotal://mesh.example/main --channel general",
        "join --server nats://mesh.example:4222 --creds codex.creds",
        "join --name reviewer --role review --workspace-mode read-only",
    )
)
def join(*, flags: JoinFlags = JoinFlags()) -> ExitCode | None:
    """Join a mesh and answer its messages.

    `cotal connector codex-app-server` is the same command.

    Where a flag is left out, the `COTAL_*` variables decide, then the agent file, then the
    config file, then the official CLI's current mesh.
    """
    from connector_codex.cli.commands.join import run

    return run(with_config_file("join", flags))


@app.command(
    help_epilogue=_examples(
        "chat", "chat --link cotal://mesh.example/main --channel general --to '#general'"
    )
)
def chat(*, flags: ChatFlags = ChatFlags()) -> ExitCode | None:
    """Talk with a teammate or on a channel.

    With no flags it finds the running `up`.
    """
    from connector_codex.cli.commands.chat import run

    return run(with_config_file("chat", flags))


@app.command(
    help_epilogue=_examples(
        'ask "Why does the build fail?"',
        'ask --new "Review this" --to role:review --json < change.diff',
        'ask --conversation login --image shot.png "Why is the button cut off?"',
    )
)
def ask(
    text: Annotated[
        list[str] | None,
        Parameter(help="The message. What is piped in follows it.", converter=converter()),
    ] = None,
    /,
    *,
    flags: AskFlags = AskFlags(),
) -> ExitCode | None:
    """Send one message and print its answer.

    Exits 0 if answered, 2 if refused or cancelled, 3 if the time ran out, 5 if the work failed.
    """
    from connector_codex.cli.commands.ask import run

    return run(" ".join(text or ()), with_config_file("ask", flags))


@app.command(help_epilogue=_examples("who", "who --creds me.creds --json"))
def who(*, flags: WhoFlags = WhoFlags()) -> ExitCode | None:
    """List who is on the mesh, and what they are doing."""
    from connector_codex.cli.commands.who import run

    return run(with_config_file("who", flags))


@app.command(
    help_epilogue=_examples(
        "invite ada", "invite ci --reusable", "invite rita --role review", "invite bo --adopt bo"
    )
)
def invite(person: Person, /, *, flags: InviteFlags = InviteFlags()) -> ExitCode | None:
    """Print a link that lets one colleague's machine in.

    Invite the same name again for each further machine of theirs.
    """
    from connector_codex.cli.commands.people import invite

    return invite(person, with_config_file("invite", flags))


@app.command(help_epilogue=_examples("revoke ada"))
def revoke(person: Person, /, *, flags: WhichPeerFlags = WhichPeerFlags()) -> ExitCode | None:
    """Remove a colleague at once, and stop their work."""
    from connector_codex.cli.commands.people import revoke

    return revoke(person, with_config_file("revoke", flags))


@app.command(help_epilogue=_examples("people", "people --json"))
def people(*, flags: StatusFlags = StatusFlags()) -> ExitCode | None:
    """List the people whom you have invited."""
    from connector_codex.cli.commands.people import list_people

    return list_people(with_config_file("people", flags))


@app.command(help_epilogue='Example: `COTAL_LINK="$(cotal-codex link)" python agent.py`')
def link(*, flags: WhichPeerFlags = WhichPeerFlags()) -> ExitCode | None:
    """Print the broker's own link, for your local programs.

    Whoever has it can read every message and pose as anyone. For a colleague, use `invite`.
    """
    from connector_codex.cli.commands.people import print_link

    # In the config file `link` is a key, so this command has no table there.
    return print_link(with_config_file(None, flags))


@app.command(help_epilogue=_examples("status", "status --state-dir DIR --json"))
def status(*, flags: StatusFlags = StatusFlags()) -> ExitCode | None:
    """Show a peer's scopes, open requests and usage."""
    from connector_codex.cli.commands.status import run

    return run(with_config_file("status", flags))


@app.command(help_epilogue=_examples("apply", "apply ada", "apply '#general'"))
def apply(scope: Scope = None, /, *, flags: ApplyFlags = ApplyFlags()) -> ExitCode | None:
    """Put a conversation's work into your folder.

    It applies all of the work, or nothing and says why. SCOPE can be a branch too. With none, it
    is the only conversation that has work.
    """
    from connector_codex.cli.commands.apply import run

    return run(scope, with_config_file("apply", flags))


@app.command(help_epilogue=_examples("doctor", "doctor --hooks hooks.json --json"))
def doctor(*, flags: DoctorFlags = DoctorFlags()) -> ExitCode | None:
    """Check Codex, its login, the sandbox and the broker.

    It takes the flags of `join`, spends no tokens and prints no secret. On a colleague's machine
    it checks only their invitation.
    """
    from connector_codex.cli.commands.doctor import run

    return run(with_config_file("doctor", flags))


@app.command(help_epilogue=_examples("login", "login -- --device-auth"))
def login(
    arguments: Annotated[
        list[str] | None, Parameter(help="For `codex login`, after `--`.", converter=converter())
    ] = None,
    /,
    *,
    flags: JoinFlags = JoinFlags(),
) -> ExitCode | None:
    """Log in a peer's private Codex home.

    Use it on a server, or if your own login is in a keyring. Give it the flags that you will give
    `join`, so that it logs in the same peer.
    """
    from connector_codex.cli.commands.login import run

    return run(arguments or [], with_config_file("login", flags))


@app.command(help_epilogue=_examples("watch", "watch '#general'"))
def watch(scope: Scope = None, /, *, flags: WhichPeerFlags = WhichPeerFlags()) -> ExitCode | None:
    """Show the work, the queue and the tokens, live."""
    from connector_codex.cli.commands.watch import run

    return run(scope, with_config_file("watch", flags))


@app.command(help_epilogue=_examples("cancel ada", "cancel '#general'"))
def cancel(
    scope: Annotated[str, _SCOPE], /, *, flags: WhichPeerFlags = WhichPeerFlags()
) -> ExitCode | None:
    """Stop a conversation's work, and tell its people.

    What is queued there is dropped too.
    """
    from connector_codex.cli.commands.cancel import run

    return run(scope, with_config_file("cancel", flags))


@app.command(help_epilogue=_examples("attach", "attach ada"))
def attach(scope: Scope = None, /, *, flags: WhichPeerFlags = WhichPeerFlags()) -> ExitCode | None:
    """Open Codex's own terminal interface on a conversation.

    There you can watch, type, steer and interrupt, but not change the sandbox or the settings.
    Leaving it leaves the work running. With no SCOPE, it opens the conversation at work, or else
    the latest.
    """
    from connector_codex.cli.commands.attach import run

    return run(scope, with_config_file("attach", flags))


@app.command(help_epilogue=_examples("history", "history ada --since 30d"))
def history(scope: Scope = None, /, *, flags: HistoryFlags = HistoryFlags()) -> ExitCode | None:
    """List turns: when, for whom, what they did and cost.

    With a SCOPE, it shows what was said.
    """
    from connector_codex.cli.commands.history import run

    return run(scope, with_config_file("history", flags))


@app.command(help_epilogue=_examples("usage", "usage --by day --since 30d --json"))
def usage(*, flags: UsageFlags = UsageFlags()) -> ExitCode | None:
    """Show who spent how many tokens."""
    from connector_codex.cli.commands.usage import run

    return run(with_config_file("usage", flags))


@app.command(help_epilogue=_examples("prune --older-than 90d --dry-run"))
def prune(*, flags: PruneFlags = PruneFlags()) -> ExitCode | None:
    """Remove old conversations for good, and their copies.

    A copy stays while it has work that is neither in your folder nor on a branch.
    """
    from connector_codex.cli.commands.prune import run

    return run(with_config_file("prune", flags))


@app.command(help_epilogue='Example: `cotal ext add "$(cotal-codex extension-path)"`')
def extension_path(
    *,
    factory: Annotated[
        bool, Parameter(help="For a CLI that says it `uses the old plugin contract`.")
    ] = False,
) -> None:
    """Print the folder of the official CLI's extension.

    With that extension, the official CLI can launch this peer.
    """
    from connector_codex.extension import write_package
    from connector_codex.folders import config_root

    print(write_package(config_root(), factory=factory))


for name in COMMAND_FLAGS:
    app[name].version_flags = ()  # Or `ask what is -V` would print the version, and exit 0.


def run(args: Sequence[str]) -> NoReturn:
    """Run a command, and turn each fault that the user can mend into one last line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The locale may not spell all that others write.
    if args and args[0] in COMMAND_FLAGS:
        _import_structlog_without_rich()
    try:
        with flushing_stdout():
            command, bound, _ = app.parse_args(
                _with_sentences_marked(args), exit_on_error=False, print_error=False, verbose=False
            )
            if command.__module__ == __name__:  # Not the help or the version, which log nothing.
                from connector_codex.cli.logs import log_to

                log_to(sys.stderr, level=logging.ERROR)
            sys.exit(command(*bound.args, **bound.kwargs) or ExitCode.DONE)
    except Exception as caught:
        from mesh import MeshError

        match error := first_of(caught):
            case CycloptsError():
                fail(_usage_complaint(error, args))
            case SetupError() | MeshError():
                fail(error)
            case BrokenPipeError():
                sys.exit(ExitCode.CANNOT_RUN)
            case UnicodeEncodeError():
                fail("A path, flag or variable is not UTF-8. Rename it, or use a UTF-8 locale.")
            case OSError(strerror=str(reason)):
                fail(f"{error.filename or 'The system says'}: {reason}.")
        raise


def _import_structlog_without_rich() -> None:
    """It would load rich, which is slow to load, for a kind of traceback that we never print."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        import_module("structlog")
        del sys.modules["rich"]


def _with_sentences_marked(args: Sequence[str]) -> list[str]:
    """Mark each word with spaces as no flag, as in `ask "- [ ] fix it"`, but not `--name="A B"`.

    A slash command's own options are no flags either, as in `ask /diff --stat`.
    """
    kind = COMMAND_FLAGS.get(args[0]) if args else None
    flags = {f"--{key}" for key in ("config", *keys_of(kind))} if kind else set()

    def is_sentence(word: str) -> bool:
        return bool(re.match(r"-\S*\s", word)) and word.partition("=")[0] not in flags

    marked: list[str] = []
    of_the_command: list[str] = []
    for word in args:
        is_text = is_sentence(word) or word.partition("=")[0] in of_the_command
        marked.append(NOT_A_FLAG + word if is_text else word)
        if kind is AskFlags and word.startswith("/") and not of_the_command:
            command, _ = split_command(word, "")
            of_the_command = re.findall(r"--[\w-]+", command.arguments) if command else []
    return marked


def _usage_complaint(error: CycloptsError, args: Sequence[str]) -> str:
    if isinstance(error, UnusedCliTokensError):
        if args[0] == "ask":
            return "A flag stands inside the message. Put the whole message in quotes."
        return f"`{args[0]}` got more arguments than it takes. See --help."
    said = str(error).replace(NOT_A_FLAG, "").partition(" Available commands:")[0]
    for word in args:
        if word.startswith("--"):  # The value of a mistyped flag may be a secret.
            said = said.replace(word, word.partition("=")[0])
    return f"{said}{'' if said.endswith(('.', '?')) else '.'} See --help."
