"""The slash commands that a peer carries out itself, each declared once.

A command is a frozen dataclass whose fields are its parsed arguments. Its class gives its name,
its usage and its line of `/help`. The union that lists it, `Immediate` or `Queued`, says when it
runs. To add one, write its class, name it in a union, and give it an arm in the `match` on that
union, which the type checker will point to.

A message that begins with a command's name is that command, whatever follows. If the rest does not
parse, the message is refused with the usage, because a model that was sent `/sync main` would
answer as if it had worked. Any other text, such as `/tmp is full`, is for the model.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import ClassVar, Self, get_args

MAX_TITLE = 250
HOW_TO_SEND_AS_TEXT = (
    "To send it to Codex as text, put a word or a quotation mark before the slash."
)


class UsageError(Exception):
    """A command's argument does not fit its usage. The message is for the sender."""


@dataclass(frozen=True)
class SlashCommand:
    """The base of every command. Unless it overrides `parse`, a command takes no argument."""

    name: ClassVar[str]
    """What follows the slash. The journal stores it, so it never changes."""
    help: ClassVar[str]
    arguments: ClassVar[str] = ""
    aliases: ClassVar[tuple[str, ...]] = ()
    costs_tokens: ClassVar[bool] = False

    @classmethod
    def parse(cls, argument: str) -> Self:
        """Read the text that follows the command's name. Raises `UsageError`."""
        if argument:
            raise cls.misused(f"/{cls.name} takes no argument.")
        return cls()

    @classmethod
    def usage(cls) -> str:
        return f"/{cls.name} {cls.arguments}".strip()

    @classmethod
    def misused(cls, cause: str) -> UsageError:
        return UsageError(f"{cause} Nothing was done. Usage: {cls.usage()}\n{HOW_TO_SEND_AS_TEXT}")


@dataclass(frozen=True)
class Cancel(SlashCommand):
    name = "cancel"
    aliases = ("stop",)
    arguments = "[mine]"
    help = "stop the work in hand and drop what is queued; on a channel, `mine` spares others'"

    only_mine: bool = False

    @classmethod
    def parse(cls, argument: str) -> Self:
        """Accept any words, since someone who types `/stop now!` must not be refused.

        Only a bare `mine` narrows it: `/stop it, that is not mine` asks for the opposite.
        """
        words = {*re.findall(r"\w+", argument.lower())}
        return cls(only_mine=words - {"only", "just", "please", "now"} == {"mine"})


@dataclass(frozen=True)
class AskStatus(SlashCommand):
    name = "status"
    help = "what I am doing here, the queue, the folder, the model and usage"


@dataclass(frozen=True)
class ListConversations(SlashCommand):
    name = "list"
    arguments = "[NAME]"
    help = "your conversations, or a channel's: subject, branch, state of work and last use"

    conversation: str | None = None

    @classmethod
    def parse(cls, argument: str) -> Self:
        if not re.fullmatch(r"[\w.-]{0,64}", argument, re.ASCII):
            raise cls.misused("/list takes only the name of a conversation.")
        return cls(argument or None)


@dataclass(frozen=True)
class Help(SlashCommand):
    name = "help"
    help = "list these commands"


@dataclass(frozen=True)
class Decision(SlashCommand):
    """The base of the two answers that an operator can give to a request for approval."""

    arguments = "CODE"

    code: str

    @classmethod
    def parse(cls, argument: str) -> Self:
        if len(argument.split()) != 1:
            raise cls.misused(f"/{cls.name} takes the code from the request for approval.")
        return cls(argument.upper())


@dataclass(frozen=True)
class Approve(Decision):
    name = "approve"
    help = "allow what a turn has asked for, if you are an operator"


@dataclass(frozen=True)
class Deny(Decision):
    name = "deny"
    help = "refuse what a turn has asked for, if you are an operator"


@dataclass(frozen=True)
class New(SlashCommand):
    name = "new"
    arguments = "[--from REF]"
    help = "start afresh, on a branch, tag or commit if you name one; uncommitted work stays"

    base: str | None = None

    @classmethod
    def parse(cls, argument: str) -> Self:
        named = re.fullmatch(r"--from(?:=|\s+)(\S+)", argument)
        if named and (base := _unquoted(named[1])):
            return cls(base)
        if argument:
            raise cls.misused("/new takes only --from and a branch, tag or commit.")
        return cls()


@dataclass(frozen=True)
class Discard(SlashCommand):
    name = "discard"
    help = "drop this conversation's work, apart from what is on its branch"


@dataclass(frozen=True)
class Compact(SlashCommand):
    name = "compact"
    help = "shorten this conversation's history"
    costs_tokens = True


@dataclass(frozen=True)
class ChooseModel(SlashCommand):
    name = "model"
    arguments = "[NAME | default]"
    help = "show or change this conversation's model"

    model: str | None = None
    """None only shows the current one."""

    @classmethod
    def parse(cls, argument: str) -> Self:
        if argument and not re.fullmatch(r"(?!\.+$)[\w.:/@+-]{1,128}", argument, re.ASCII):
            raise cls.misused("That is not a model's name.")
        return cls(argument or None)


@dataclass(frozen=True)
class ChooseEffort(SlashCommand):
    name = "effort"
    arguments = "[LEVEL | default]"
    help = "show or change how hard the model thinks here"

    level: str | None = None
    """None only shows the current one."""

    @classmethod
    def parse(cls, argument: str) -> Self:
        if len(argument.split()) > 1:
            raise cls.misused("A level is one word.")
        return cls(argument.lower() or None)


@dataclass(frozen=True)
class Diff(SlashCommand):
    name = "diff"
    arguments = "[--stat] [PATH]"
    help = "show this conversation's work"

    stat: bool = False
    path: str = ""

    @classmethod
    def parse(cls, argument: str) -> Self:
        words = _words(argument)
        paths = [word for word in words if word != "--stat"]
        if len(paths) > 1 or any(path.startswith("-") for path in paths):
            raise cls.misused("/diff takes only --stat and one path, quoted if it has spaces.")
        return cls(stat="--stat" in words, path=_unquoted(paths[0]) if paths else "")


@dataclass(frozen=True)
class Get(SlashCommand):
    name = "get"
    arguments = "PATH | --patch"
    help = "fetch a file, or all the work as a patch for `git apply`"

    path: str | None = None
    """None asks for the patch."""

    @classmethod
    def parse(cls, argument: str) -> Self:
        if argument == "--patch":
            return cls()
        words = _words(argument)
        if len(words) != 1 or argument.startswith("-") or not _unquoted(argument):
            raise cls.misused("/get takes --patch or one path, quoted if it has spaces.")
        return cls(_unquoted(argument))


@dataclass(frozen=True)
class CommitWork(SlashCommand):
    name = "commit"
    arguments = "[--branch NAME] [message]"
    help = "put that work on a branch"

    branch: str | None = None
    message: str = ""

    @classmethod
    def parse(cls, argument: str) -> Self:
        if verbatim := re.fullmatch(r"--\s+(.*)", argument, re.DOTALL):
            return cls(None, verbatim[1])
        name = r"""(["'][^\0]*?["']|[^\s\0-][^\s\0]*)"""
        if named := re.fullmatch(rf"--branch(?:=|\s+){name}(?!\S)\s*(.*)", argument, re.DOTALL):
            return cls(_unquoted(named[1]), _unquoted(named[2]))
        if re.match(r"--|-[A-Za-z]+\b", argument) or re.search(r"\s--branch[= ]\S+$", argument):
            raise cls.misused("The only option of /commit is --branch NAME, before the message.")
        return cls(None, _unquoted(argument))


@dataclass(frozen=True)
class OpenPullRequest(SlashCommand):
    name = "pr"
    arguments = "[TITLE]"
    help = "commit and push that work, and open a pull request for it"

    title: str = ""

    @classmethod
    def parse(cls, argument: str) -> Self:
        if re.match(r"--|-[A-Za-z]+\b", argument):
            raise cls.misused("/pr has no options.")
        if len(argument.splitlines()) > 1 or len(argument) > MAX_TITLE:
            raise cls.misused(f"A title is one line of at most {MAX_TITLE} characters.")
        return cls(_unquoted(argument))


@dataclass(frozen=True)
class Sync(SlashCommand):
    name = "sync"
    help = "move that work onto the newest commit of its base"


Immediate = Cancel | AskStatus | ListConversations | Help | Approve | Deny
"""Commands about the work in hand, which cannot wait behind it. `Admission` matches on these."""

Queued = (
    New | ChooseModel | ChooseEffort | Diff | Get | CommitWork | OpenPullRequest | Sync | Discard
)
"""Commands that keep their place among a scope's messages. `CommandRunner` matches on these."""

AnyCommand = Immediate | Compact | Queued
"""`Compact` queues too, but Codex runs it as a turn, so the conversation starts it as one."""

COMMANDS: tuple[type[AnyCommand], ...] = get_args(AnyCommand)
BY_NAME = {name: command for command in COMMANDS for name in (command.name, *command.aliases)}

_SLASH_WORD = re.compile(r"/([A-Za-z]+)(?=[!?.,:;]*(?:\s|$))(.*)", re.DOTALL)
"""A word after a slash, with punctuation at most. So `/new/a.py` and `/diff.txt` are only paths."""


def split_command(text: str, our_name: str) -> tuple[type[AnyCommand] | None, str]:
    """Return the command that the text begins with, if any, and its argument, not yet parsed."""
    match = _SLASH_WORD.fullmatch(_without_mention(text, our_name))
    if match and (command := BY_NAME.get(match[1].lower())):
        return command, match[2].strip()
    return None, ""


def parse_command(command: type[AnyCommand], argument: str) -> AnyCommand:
    """Parse what `split_command` returned. Raises `UsageError`."""
    punctuation = re.match(r"[!?.,:;]+(?!\S)", argument)
    is_a_path = command is Diff and punctuation and punctuation[0] == "."
    if punctuation and command is not Cancel and not is_a_path:
        # `/commit? What is that?` is a question, and must not commit.
        raise command.misused(f"/{command.name} cannot be followed by punctuation.")
    return command.parse(argument)


def help_text() -> str:
    lines = ["Write to me, or mention me on a channel. A follow-up steers the work in hand."]
    for command in COMMANDS:
        spellings = [command.usage(), *(f"/{alias}" for alias in command.aliases)]
        lines.append(f"{', '.join(spellings)}: {command.help}")
    return "\n".join(lines)


def misspelling(text: str, our_name: str, also: Iterable[str] = ()) -> str | None:
    """Return a hint if the text is a lone slash word that is nearly a command, or one of `also`."""
    match = re.fullmatch(r"/([a-z]{2,12})", _without_mention(text, our_name).lower())
    known = [*BY_NAME, *also]
    if match is None or (word := match[1]) in known:
        return None
    shuffled = [each for each in known if sorted(each) == sorted(word)]
    close = shuffled or get_close_matches(word, known, n=1, cutoff=0.75)
    return f"There is no /{word}. Did you mean /{close[0]}?" if close else None


def _without_mention(text: str, our_name: str) -> str:
    return re.sub(rf"^@{re.escape(our_name)}[:,]?\s*", "", text.strip(), flags=re.IGNORECASE)


def _words(argument: str) -> list[str]:
    """Split at spaces outside quotes. Unlike a shell, allow `it's` and keep backslashes."""
    return re.findall(r""""[^"]*"(?!\S)|'[^']*'(?!\S)|\S+""", argument)


def _unquoted(text: str) -> str:
    """Remove the quotes that people put round a path, a name or a message, as they do for git."""
    quote, inside = text[:1], text[1:-1]
    is_quoted = quote in ("'", '"') and text.endswith(quote) and quote not in inside
    return inside if is_quoted and len(text) > 1 else text
