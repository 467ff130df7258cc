"""Opening a thread in a scope's sandbox, and checking that it is there."""

from collections.abc import Sequence
from dataclasses import dataclass

from connector_codex.app_server import AppServer, Environment, Json, OpenedThread
from connector_codex.errors import SetupError

APPROVALS = "on-request"
"""Codex's approval policy.

Under `never` it refuses any `rm -rf`. We approve every request, since what is approved still runs
in the sandbox.
"""
SANDBOX = "danger-full-access"
"""Codex's sandbox mode. In any other, the executor would nest a sandbox in ours."""


@dataclass(frozen=True)
class Thread:
    id: str
    environment: Environment
    """The thread's sandbox. Codex forgets it on a resume, so each turn names it again."""
    token: str
    model: str
    instructions: str
    """The instructions that the thread was opened with, which a compaction brings back."""
    rollout: str | None = None
    """The file that holds the thread's history."""


@dataclass(frozen=True, kw_only=True)
class ThreadSetup:
    """What a thread is opened with. Codex forgets some of it, so a resume repeats it all."""

    environment: Environment
    config: Json
    """Settings for this thread alone, which override the home's."""
    provider: str
    model: str | None
    instructions: str

    async def open(
        self, server: AppServer, saved: str | None, tools: Sequence[Json]
    ) -> OpenedThread:
        # Never a `cwd`: Codex would trust that folder, and load its `.codex/config.toml`.
        settings: Json = {
            "approvalPolicy": APPROVALS,
            "sandbox": SANDBOX,
            "modelProvider": self.provider,
            "model": self.model,
            "developerInstructions": self.instructions,
            "config": self.config,
        }
        if saved:
            opened = await server.resume_thread(saved, settings)
        else:
            settings["environments"] = [self.environment.selection]
            opened = await server.start_thread(settings, tools)
        if differences := self._differences(opened, saved):
            await server.unsubscribe(opened.id)
            what = " and ".join(differences)
            raise SetupError(
                f"Codex opened this conversation with another {what} than asked for",
                "Nothing was run. Ask the operator to run `cotal-codex doctor`.",
            )
        return opened

    def _differences(self, opened: OpenedThread, saved: str | None) -> list[str]:
        as_asked = {
            "thread": saved in (None, opened.id),
            "approval policy": opened.approval_policy == APPROVALS,
            "sandbox mode": opened.sandbox == "dangerFullAccess",
            "environment": bool(saved) or opened.environment_ids == [self.environment.id],
        }
        return [name for name, same in as_asked.items() if not same]
