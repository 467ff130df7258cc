"""Puts together all that the model is sent with a scope's requests, and notes what it has read."""

from dataclasses import dataclass

from connector_codex.host.conversation.state import Jobs, askers_of
from connector_codex.host.scopes.attachments import Attachments
from connector_codex.host.scopes.attendant import Attendant
from connector_codex.host.scopes.healer import Healer
from connector_codex.host.scopes.prompt import Prompts
from connector_codex.host.scopes.thread import ScopeThread


@dataclass(frozen=True)
class Inputs:
    thread: ScopeThread
    prompts: Prompts
    attachments: Attachments
    healer: Healer
    attendant: Attendant

    async def start_turn(self, jobs: Jobs, note: str) -> str:
        """Returns the turn's id. The `note` is what the model should know of the files."""
        notes = [*self.attendant.catch_up(askers_of(jobs)), *filter(None, [note])]
        shown = await self.attachments.show(jobs, self.thread.workspace)
        text = shown.preface + self.prompts.for_a_new_turn(jobs, notes)
        text = self.healer.with_recap(text, jobs[0].batch)
        schema = self.attachments.schema_of(jobs[0])
        return await self.thread.start_turn(text, str(jobs[0].batch), shown.images, schema)

    async def steer(self, turn: str, jobs: Jobs) -> None:
        shown = await self.attachments.show(jobs, self.thread.workspace)
        text = shown.preface + self.prompts.for_a_steer(jobs)
        await self.thread.steer(turn, text, str(jobs[0].batch), shown.images)

    def was_read(self, batch: str | None) -> None:
        self.prompts.was_read(batch)
        self.thread.was_read(batch)
        self.healer.was_read(batch)
