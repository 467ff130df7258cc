"""The operator's hooks. Codex runs them outside the sandbox, in the operator's folder."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from connector_codex.app_server import AppServer, Json
from connector_codex.errors import SetupError
from connector_codex.system.paths import joined, real, search_path

_MEND = "Mend the file, or leave out --hooks."
_LIKE_A_FILE = re.compile(
    # Not a branch.
    r"(?!(origin|upstream|refs)/)[\w.~/-]*/[\w.-]+|[\w-]+\.(py|sh|[cm]?js|ts|rb)"
)
_GIT_ROOT = re.compile(r"\$\(\s*git rev-parse --show-toplevel\s*\)")


@dataclass(frozen=True)
class Hooks:
    path: Path
    workspace: Path
    text: str

    @classmethod
    def read(cls, path: Path, workspace: Path) -> "Hooks":
        try:
            hooks = cls(path, workspace, path.read_text(encoding="utf-8-sig"))
            declared = _handlers(json.loads(hooks.text))
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise SetupError(f"Cannot read the hooks in {path}: {cause}", _MEND) from error
        if not declared:
            raise SetupError(f"{path} declares no hooks", _MEND)
        for handler in declared:
            hooks._check_quoting(handler["command"])
        return hooks

    def programs(self, folder: Path) -> list[Path]:
        """List the files that the commands name from `folder`, and their scripts' folders."""
        variables = {**self._variables(), "PWD": str(folder)}
        named = [
            path
            for handler in _handlers(json.loads(self.text))
            for path in files_named(_words(handler["command"], variables), folder)
        ]
        # A script loads what lies beside it. At the top of the project, that is the project.
        beside = {path.parent for path in named if path.is_file()} - {folder, self.workspace}
        return [self.path, *named, *sorted(beside)]

    def for_codex(self) -> str:
        """The file's text, with each command given the operator's surroundings, not Codex's."""
        scripts = [path for path in self.programs(self.workspace) if path.suffix == ".py"]
        variables = self._variables() | {
            # A sender could make a folder that is missing, in time for the next hook.
            "PATH": joined(folder for folder in search_path() if os.path.isdir(folder)),  # noqa: PTH112
            # Python would otherwise import from the workspace, where senders may write.
            "PYTHONSAFEPATH": "1",
            "PYTHONPATH": joined({path.parent for path in scripts} - {self.workspace}),
        }
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        document = json.loads(self.text)
        for handler in _handlers(document):
            handler["command"] = f"export {exports}; {handler['command']}"
        return json.dumps(document, indent=2)

    async def trust(self, server: AppServer, installed: Path) -> Json:
        """Return the setting that makes Codex run exactly these hooks. It skips others silently."""
        listed = await server.hooks(installed.parent)
        for hook in listed.hooks:
            if hook.source_path != installed:
                # Codex trusts an administrator's hooks, and has one switch for theirs and ours.
                raise SetupError(
                    f"With --hooks, Codex would also run the hooks in {hook.source_path} on what "
                    "senders write, outside the sandbox",
                    "Leave out --hooks, or ask this machine's administrator to remove them.",
                )
        ours = listed.hooks
        declared = len(_handlers(json.loads(self.text)))
        if len(ours) != declared:
            why = "; ".join(listed.problems) or "check the names of the events"
            # Codex speaks of our copy, which is laid out differently.
            why = re.sub(
                r" at line \d+ column \d+", "", why.replace(str(installed), str(self.path))
            )
            raise SetupError(
                f"Codex takes {len(ours)} of {declared} hooks in {self.path}: {why}", _MEND
            )
        return {"state": {hook.key: {"trusted_hash": hook.current_hash} for hook in ours}}

    def _check_quoting(self, command: str) -> None:
        """Refuse a bare variable that the shell would split.

        A hook that cannot run blocks nothing.
        """
        for name, value in self._variables().items():
            spaced = Template(command).safe_substitute({name: "a b"})
            if " " in value and len(_split(spaced)) != len(_split(command)):
                raise SetupError(
                    f"A hook in {self.path} would break ${name} apart, since {value} has a space",
                    "Put the variable in double quotes.",
                )

    def _variables(self) -> dict[str, str]:
        return {"HOME": str(Path.home()), "CLAUDE_PROJECT_DIR": str(self.workspace)}


def files_named(words: Sequence[str], folder: Path) -> Iterator[Path]:
    """The words of a command that are files, or are spelled like files that could be created."""
    for word in words:
        path = folder / os.path.expanduser(word)  # noqa: PTH111 - `Path`'s raises on `~nobody`.
        spelled_like_one = _LIKE_A_FILE.fullmatch(word)
        if os.path.isfile(path) or (spelled_like_one and not os.path.exists(real(path))):  # noqa: PTH110, PTH113
            yield path


def _handlers(document: object) -> list[Json]:
    match document:
        case {"hooks": dict(events)} if all(isinstance(each, list) for each in events.values()):
            return [each for groups in events.values() for group in groups for each in _of(group)]
    raise ValueError('it needs a "hooks" object that gives each event a list')


def _of(group: object) -> list[Json]:
    match group:
        case {"hooks": list(handlers)} if all(map(_is_command, handlers)):
            return handlers
    raise ValueError('each entry needs a "hooks" list, and each of those a "command"')


def _is_command(handler: object) -> bool:
    return isinstance(handler, dict) and isinstance(handler.get("command"), str)


def _words(command: str, variables: dict[str, str]) -> list[str]:
    """A command's words, with those of any script quoted in it, as in `sh -c '…'`."""
    command = _GIT_ROOT.sub("${PWD}", re.sub(r"\$\{(\w+):?-[^}]*\}", r"${\1}", command))
    words = _split(command)
    inner = [word for word in words if " " in word and word != command]
    nested = [each for word in inner for each in _words(word, variables)]
    return [*(Template(word).safe_substitute(variables) for word in words), *nested]


def _split(command: str) -> list[str]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError:
        return command.split()
