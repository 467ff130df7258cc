"""A project's AGENTS.md files and skills, chosen as Codex would choose them.

They come from the operator's folder and never from a copy, so no sender's file instructs anyone.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.runtime.config.skills import Skill, list_for_the_model, read_skill, skill_files
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.system.paths import links_on_the_way, read_plain_file, real, within

USUAL = ("AGENTS.override.md", "AGENTS.md")

_SKILLS = "Skills. When one fits or is named, read its file and follow it:"


@dataclass(frozen=True)
class Instructions:
    project: Project
    file_names: Sequence[str]
    """In each folder, the first that exists wins."""
    max_bytes: int
    """For all the files together, spent from the top down."""
    more_skills: Sequence[Skill] = ()
    """The operator's own."""

    @property
    def folders(self) -> list[Path]:
        folder = self.project.folder
        return [p for p in (*reversed(folder.parents), folder) if within(p, [self.project.top])]

    async def read(self) -> str:
        now = await self._snapshot_if_linked()
        parts, budget = [], self.max_bytes
        for folder in self.folders:
            present = (folder / name for name in self.file_names if os.path.isfile(folder / name))  # noqa: PTH113
            if path := next(present, None):
                text = self._text(path, budget, now)
                budget = max(0, budget - len(text.encode()))
                if text:
                    parts.append(
                        f"The project's {self.project.selection.relative(path)}:\n\n{text}"
                    )
        if listed := list_for_the_model(self._skills(now)):
            parts.append("\n".join([_SKILLS, *listed]))
        return "\n\n".join(parts)

    async def skills_named_in(self, text: str) -> dict[str, str]:
        """Map the name of each skill that a message asks for, as `$name`, to its file."""
        skills = self._skills(await self._snapshot_if_linked()) if "$" in text else []
        return {skill.name: skill.place for skill in skills if skill.is_named_in(text)}

    def obeys(self, path: str) -> bool:
        """Whether a file at this path would be read as instructions, through a link or not."""
        skills = [
            *(home / "skills" for home in self._homes),
            *(f.parent for f in self._skill_files()),
        ]
        sources = [*self._files, *self._homes, *skills, *self._skill_files()]
        steps = [link for source in sources for link in links_on_the_way(source)]
        return within(self.project.top / path, [*map(real, sources), *steps])

    @property
    def _files(self) -> list[Path]:
        return [folder / name for folder in self.folders for name in self.file_names]

    @property
    def _homes(self) -> list[Path]:
        return [folder / name for folder in self.folders for name in (".agents", ".codex")]

    def _skill_files(self) -> Iterator[Path]:
        for skills in (home / "skills" for home in self._homes):
            if within(real(skills), [self.project.top]):
                yield from skill_files(skills)

    def _skills(self, now: Snapshot | None) -> list[Skill]:
        folder, read = self.project.folder, partial(self._text, now=now)
        own = (read_skill(f, os.path.relpath(f, folder), read) for f in self._skill_files())
        return [*filter(None, own), *self.more_skills]

    async def _snapshot_if_linked(self) -> Snapshot | None:
        """Only a snapshot tells whether senders may read what a link leads to."""
        if any(real(file) != file for file in (*self._files, *self._skill_files())):
            with suppress(SetupError):
                async with self.project.store_in_use():
                    return await self.project.snapshot()
        return None

    def _text(self, path: Path, limit: int, now: Snapshot | None) -> str:
        """A link counts if it leads to a file of the project's that senders may read."""
        source, project = real(path), self.project
        if not within(source, [project.top]):
            return ""
        inner = project.selection.relative(source)
        if project.selection.is_withheld(inner) or not (
            source == path or (now and project.may_be_read(inner, now))
        ):
            return ""
        return read_plain_file(source, limit)
