"""Finding and reading skills as Codex does, and listing them for the model.

Codex cannot do this itself, since it would read them from a sender's copy. Whatever is left out of
the list is logged, once.
"""

import os
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import structlog
import yaml

from connector_codex.errors import SetupError
from connector_codex.system.paths import read_plain_file, real

log = structlog.get_logger()

HEAD = 65_536
"""Bytes of a SKILL.md in which its name and description must end."""
MAX_DEPTH = 6
MAX_FOLDERS = 5_000
MAX_NAME = 64
MAX_DESCRIPTION = 1024
MAX_LIST = 40_000
"""The most characters in the list, which is about what Codex allows its default model."""

_FRONT = re.compile(r"---[ \t]*\n(.*?)\n[ \t]*---[ \t]*$", re.DOTALL | re.MULTILINE)
_FIELD = re.compile(r"^(name|description):(.*(?:\n(?:[ \t].*)?$)*)", re.MULTILINE)

Reader = Callable[[Path, int], str]
"""A function that returns up to so many bytes of a file, or nothing if it may not be read."""


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    place: str
    """The path of its SKILL.md, as the model is to open it."""
    is_offered: bool
    """Whether the model may choose it. If not, only a message that says `$name` brings it in."""

    def line(self, longest_description: int) -> str:
        return f"- {self.name} ({self.place}): {self.description[:longest_description]}".strip(": ")

    def is_named_in(self, text: str) -> bool:
        return bool(re.search(rf"\${re.escape(self.name)}(?![\w-])", text))


def skill_files(root: Path) -> Iterator[Path]:
    """Find the SKILL.md files, the shallowest first, through links but in no hidden folder."""
    waiting, seen = deque([(root, 0)]), set[Path]()
    while waiting and len(seen) < MAX_FOLDERS:
        folder, depth = waiting.popleft()
        if (target := real(folder)) in seen:
            continue
        seen.add(target)
        with suppress(OSError):
            for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
                if entry.name == "SKILL.md":
                    yield Path(entry)
                elif depth < MAX_DEPTH and not entry.name.startswith(".") and os.path.isdir(entry):  # noqa: PTH112
                    waiting.append((Path(entry), depth + 1))
    if waiting:
        _log_left_out(str(root), f"only its first {MAX_FOLDERS:,} folders are searched")


def read_skill(file: Path, place: str, read: Reader) -> Skill | None:
    front = _FRONT.match(read(file, HEAD))
    fields = _fields(front[1]) if front else {}
    name, description = fields.get("name") or file.parent.name, fields.get("description")
    if not description:
        _log_left_out(place, "it is unreadable, or has no `description` between two `---` lines")
        return None
    if len(name) > MAX_NAME:
        _log_left_out(place, f"its name is over {MAX_NAME} characters")
        return None
    policy = _policy(read(file.parent / "agents/openai.yaml", HEAD))
    if isinstance(products := policy.get("products"), list) and products:  # noqa: SIM102
        if "codex" not in (str(product).lower() for product in products):
            _log_left_out(place, "its `products` do not include codex")
            return None
    if not (is_offered := str(policy.get("allow_implicit_invocation")).lower() != "false"):
        _log_left_out(place, f"allow_implicit_invocation is false, so it waits for ${name}")
    return Skill(name, description[:MAX_DESCRIPTION], place, is_offered)


def list_for_the_model(skills: Iterable[Skill]) -> list[str]:
    """Give each offered skill a line. For room, descriptions are cut before any skill is."""
    offered = [skill for skill in skills if skill.is_offered]

    def size(longest: int) -> int:
        return sum(len(skill.line(longest)) for skill in offered)

    longest = bisect_right(range(1, MAX_DESCRIPTION + 1), MAX_LIST, key=size)
    lines = [skill.line(longest) for skill in offered]
    fitting = bisect_right([*accumulate(map(len, lines))], MAX_LIST)
    if rest := offered[fitting:]:
        _log_left_out(f"{rest[0].place} and {len(rest) - 1} more", "the list is full")
    return lines[:fitting]


def operators_skills(folders: Sequence[Path]) -> dict[Path, Skill]:
    """Read the skills of `--skills`. Each comes under its folder, which commands must see."""
    found: dict[Path, Skill] = {}
    for folder in folders:
        if not (files := [real(each.parent) / each.name for each in skill_files(folder)]):
            raise SetupError(f"--skills {folder} holds no SKILL.md", "Check the path.")
        skills = {f.parent: s for f in files if (s := read_skill(f, str(f), _read_operators))}
        if not skills:
            raise SetupError(
                f"{files[0]} is not a skill that Codex would use",
                "Make it a plain file that starts with YAML for `name` and `description`, "
                "between two `---` lines.",
            )
        found |= skills
    return found


def _read_operators(file: Path, limit: int) -> str:
    """Read a skill's file. A linked SKILL.md is left out, since commands could not follow it."""
    return read_plain_file(file if file.name == "SKILL.md" else real(file), limit)


@lru_cache(maxsize=MAX_FOLDERS)
def _fields(front: str) -> dict[str, str]:
    """Read a skill's YAML. Much that is published is invalid, such as `description: For: this`."""
    fields = _mapping(front)
    if not fields:
        for found in _FIELD.finditer(front):
            as_prose = re.split(r"\s#", found[2])[0]
            fields |= _mapping(found[0]) or {found[1]: as_prose}
    return {key: " ".join(text.split()) for key, text in fields.items() if isinstance(text, str)}


@lru_cache(maxsize=MAX_FOLDERS)
def _policy(text: str) -> dict[str, object]:
    policy = _mapping(text).get("policy")
    return policy if isinstance(policy, dict) else {}


def _mapping(text: str) -> dict[str, object]:
    """Parse YAML with every scalar as text. The result is empty unless it is a valid mapping."""
    with suppress(yaml.YAMLError, RecursionError):
        if isinstance(value := yaml.load(text, yaml.BaseLoader), dict):
            return value
    return {}


@lru_cache(maxsize=MAX_FOLDERS)
def _log_left_out(skill: str, cause: str) -> None:
    log.warning("skill.left_out", skill=skill, cause=cause)
