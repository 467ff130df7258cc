"""The operator's own skills, which `--skills` offers beside the project's."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import yaml

from connector_codex.errors import SetupError
from connector_codex.system.paths import read_plain_file, real

HEAD = 8192
"""Bytes of a SKILL.md in which its name and description must end."""


def skill_files(folder: Path) -> list[Path]:
    # `**` passes over a link, and a skill's folder is often one.
    return sorted({*folder.glob("*/SKILL.md"), *folder.glob("**/SKILL.md")})


def summary(text: str, place: str | Path) -> str | None:
    """Describe a skill in a line for the model's list, or return None if the text is no skill."""
    front = re.match(r"---\n(.*?)\n---", text, re.DOTALL)
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        match front and yaml.safe_load(front[1]):
            case {"name": str(name), "description": str(description)}:
                return f"- {name} ({place}): {' '.join(description.split())}"
    return None


def operators_skills(folders: Iterable[Path]) -> dict[Path, str]:
    """Map the folder of each skill, which commands must be able to read, to its summary."""
    found = {}
    for folder in folders:
        # Codex keeps its bundled ones in a hidden folder among the user's.
        files = [file for file in skill_files(folder) if "/." not in f"/{file.relative_to(folder)}"]
        if not files:
            raise SetupError(f"--skills {folder} holds no SKILL.md", "Check the path.")
        for file in (real(each.parent) / each.name for each in files):
            if not (line := summary(read_plain_file(file, HEAD), file)):
                raise SetupError(
                    f"{file} is not a skill",
                    "Make it a plain file that starts with YAML for `name` and `description`, "
                    "between two `---` lines.",
                )
            found[file.parent] = line
    return found
