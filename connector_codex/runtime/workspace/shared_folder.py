"""Applying a scope's work before each answer, in `shared` mode, and saying what was held back."""

from collections.abc import Mapping
from dataclasses import replace

from connector_codex import locks
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.current import CurrentTask
from connector_codex.runtime.workspace.instructions import Instructions
from connector_codex.runtime.workspace.outcomes import aside_of
from connector_codex.runtime.workspace.work import TaskChanges


class SharedFolder:
    def __init__(self, instructions: Instructions) -> None:
        self._instructions = instructions
        self._left_out: Mapping[str, str | None] = {}
        """What the folder last did not get, so that the same is not said with every answer."""

    def forget(self) -> None:
        self._left_out = {}

    async def apply(self, current: CurrentTask) -> tuple[set[str], str]:
        """Apply what needs no review. Returns those paths, and what to say of the rest."""
        await current.save(current.task.but(conflicts=()))
        work, applier, task = await current.finished_work(), current.applier, current.task
        # Another scope's apply must not come between looking at the folder and writing to it.
        with await locks.wait_to_claim(current.store.path / "shared.lock"):
            held = await applier.needing_review(task, work, self._instructions.obeys)
            files = await current.store.replace_paths(work.files, held, task.given.files)
            written = {*await current.apply(replace(work, files=files))}
        left_out = {**await current.store.changes(files, work.files), **work.aside}
        is_news = bool(written) or left_out != self._left_out
        self._left_out = left_out
        return written, _describe(held, work) if is_news else ""


def _describe(held: Mapping[str, str], work: TaskChanges) -> str:
    said = []
    if held:
        reasons = "; ".join(f"{names.listed([path])} {why}" for path, why in [*held.items()][:10])
        more = f"; and {len(held) - 10:,} more" if len(held) > 10 else ""
        said.append(
            f"Held back from the shared folder: {reasons}{more}. The operator can review them "
            "and run `cotal-codex apply`, or /discard drops them."
        )
    if work.aside:
        said.append(f"Not in the shared folder: Codex's work on {names.listed(aside_of(work))}.")
    return " ".join(said)
