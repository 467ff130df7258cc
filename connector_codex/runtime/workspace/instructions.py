"""A project's AGENTS.md files and skills, chosen as Codex would choose them.

They come from the operator's folder and never from a copy, so no sender's file instructs anyone.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from connector_codex.runtime.paths import read_plain_file, real, within
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.project import Project
from connector_codex.runtime.workspace.store import beneath

USUAL = ("AGENTS.override.md", "AGENTS.md")
MAX_SKILLS = 100


@dataclass(frozen=True)
class Instructions:
    project: Project
    file_names: Sequence[str]
    """In each folder, the first that exists wins."""
    max_bytes: int
    """For all the files together, spent from the top down."""

    @property
    def folders(self) -> list[Path]:
        folder = self.project.folder
        return [p for p in (*reversed(folder.parents), folder) if within(p, [self.project.top])]

    def read(self, is_genuine: Callable[[Path], bool] = lambda _: True) -> str:
        parts, budget = [], self.max_bytes
        for folder in self.folders:
            present = (folder / name for name in self.file_names if os.path.isfile(folder / name))  # noqa: PTH113
            if path := next(filter(is_genuine, present), None):
                text = self._text(path, budget)
                budget = max(0, budget - len(text.encode()))
                parts += [f"The project's {self.project.relative(path)}:\n\n{text}"] * bool(text)
        if skills := [*self._skills(is_genuine)][:MAX_SKILLS]:
            heading = (
                "The project's skills. When one fits or is named, read its file and follow it:"
            )
            parts.append("\n".join([heading, *skills]))
        return "\n\n".join(parts)

    def _skills(self, is_genuine: Callable[[Path], bool]) -> Iterator[str]:
        homes = [folder / name for folder in self.folders for name in (".agents", ".codex")]
        for home in (home for home in homes if os.access(home, os.R_OK) and is_genuine(home)):
            for path in sorted(home.glob("skills/**/SKILL.md")):
                front = re.match(r"---\n(.*?)\n---", self._text(path, 8192), re.DOTALL)
                with suppress(yaml.YAMLError, RecursionError):
                    match front and yaml.safe_load(front[1]):
                        case {"name": str(name), "description": str(description)}:
                            place = os.path.relpath(path, self.project.folder)
                            yield f"- {name} ({place}): {' '.join(description.split())}"

    def _text(self, path: Path, limit: int) -> str:
        """A link counts if it leads to a file of the project's that senders may read."""
        source, project = real(path), self.project
        if not within(source, [project.top]):
            return ""
        inner = project.relative(source)
        hidden = beneath(inner, project.withheld) or {".git", ".cotal"} & {*inner.split("/")}
        return "" if hidden or names.is_env_file(inner) else read_plain_file(source, limit)
