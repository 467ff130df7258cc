"""Opening a thread with a scope's permissions, and checking that it has them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from connector_codex.app_server import AppServer, Json, OpenedThread
from connector_codex.runtime.faults import Fault
from connector_codex.runtime.sandbox import Confinement
from connector_codex.runtime.workspace import read_plain_file
from connector_codex.settings import WorkspaceMode

PROFILE = "scope"
"""Defined only in the request, so that a resume which leaves it out fails."""

_NOTES = {
    WorkspaceMode.SHARED: (
        "The working folder is shared with the whole team. Other conversations read and change its "
        "files, perhaps while you work, so put nothing private there and leave their changes be. "
        "Use $TMPDIR for what is yours alone. You cannot commit."
    ),
    WorkspaceMode.ISOLATED: (
        "The working folder is this conversation's own checkout of the team's repository. You "
        "cannot commit: when the work is ready, the person sends /commit to put it on a branch."
    ),
    WorkspaceMode.READ_ONLY: (
        "The working folder is read-only. Give changes as a diff in your answer, and use $TMPDIR "
        "for anything that you need to write."
    ),
}
_PART_OF_A_REPOSITORY = (
    "It is one folder of a larger repository. The rest is hidden from you and intact, though git "
    "may list it as deleted: use `git status .`."
)


@dataclass(frozen=True)
class Thread:
    id: str
    confinement: Confinement
    model: str
    instructions: str
    """In full. A resumed thread sees new ones only if they are added, or after a compaction."""

    @property
    def cwd(self) -> Path:
        return self.confinement.folder

    @property
    def instructions_digest(self) -> str:
        return hashlib.sha256(self.instructions.encode(errors="replace")).hexdigest()[:16]


def full_instructions(given: str, mode: WorkspaceMode, confinement: Confinement) -> str:
    """Codex does not read AGENTS.md in a folder that it does not trust, so we pass it on."""
    parts = [given, _NOTES[mode if confinement.writable else WorkspaceMode.READ_ONLY]]
    if confinement.top != confinement.folder:
        parts.append(_PART_OF_A_REPOSITORY)
    if confinement.agents_md and (text := read_plain_file(confinement.agents_md)):
        parts.append(f"The project's AGENTS.md:\n\n{text}")
    return "\n\n".join(filter(None, parts))


@dataclass(frozen=True, kw_only=True)
class ThreadSetup:
    """What a thread is opened with. Codex forgets some of it, so a resume repeats it all."""

    confinement: Confinement
    scratch: Path
    environment: dict[str, str]
    approval_policy: str
    hooks: Json
    provider: str
    model: str | None
    instructions: str

    async def open(self, server: AppServer, saved: str | None, tools: Sequence[Json]) -> Thread:
        if saved:
            opened = await server.resume_thread(saved, self._params())
        else:
            opened = await server.start_thread(self._params(), tools)
        if drift := self._drift(opened, saved):
            await server.unsubscribe(opened.id)
            raise Fault(
                f"Codex opened this conversation with another {' and '.join(drift)} than asked for",
                "Nothing was run. Send /new, or ask the operator to run `cotal-codex doctor`.",
            )
        return Thread(opened.id, self.confinement, opened.model, self.instructions)

    def _params(self) -> Json:
        folder = str(self.confinement.folder)
        return {
            "cwd": folder,
            "approvalPolicy": self.approval_policy,
            "permissions": PROFILE,
            "modelProvider": self.provider,
            "model": self.model,
            "developerInstructions": self.instructions,
            "config": {
                "permissions": {PROFILE: self.confinement.profile(self.scratch)},
                "shell_environment_policy": {"set": self.environment},
                # Else Codex trusts the folder, and merges its `.codex/config.toml` into ours.
                "projects": {folder: {"trust_level": "untrusted"}},
                "hooks": self.hooks,
            },
        }

    def _drift(self, opened: OpenedThread, saved: str | None) -> list[str]:
        rules = self.confinement.rules
        writable = {self.scratch, *(path for path in rules if rules[path] == "write")}
        as_asked = {
            "thread": saved in (None, opened.id),
            "folder": opened.cwd == self.confinement.folder,
            "permission profile": opened.profile == PROFILE,
            "approval policy": opened.approval_policy == self.approval_policy,
            "network setting": opened.network == self.confinement.network,
            "set of writable folders": writable.issuperset(opened.writable),
        }
        return [name for name, same in as_asked.items() if not same]
