"""A scope's workspace as the host sees it: its files, its sandbox, and the turns in between."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import anyio

from connector_codex.app_server import Json
from connector_codex.errors import SetupError
from connector_codex.runtime.faults import writing
from connector_codex.runtime.git import EMAIL, NAME
from connector_codex.runtime.sandbox.pool import SandboxPool
from connector_codex.runtime.sandbox.sandbox import Sandbox, SandboxSpec, TurnHooks
from connector_codex.runtime.workspace.copied import Copied, Person
from connector_codex.runtime.workspace.record import Shelf
from connector_codex.runtime.workspace.repository import short
from connector_codex.runtime.workspace.site import Site
from connector_codex.settings import CodexSettings, WorkspaceMode
from connector_codex.state import write_whole
from connector_codex.system import disk

_COPY = (
    "The working folder is this conversation's own copy of the team's project{holding}. Use git "
    "as you like; it has no remote. Your changes reach nobody until the person sends /commit, "
    "which puts your commits and what is uncommitted on a branch. /diff shows them the work."
)
_FILES = {
    WorkspaceMode.COPY: _COPY.format(holding=", with any work that its owner has not committed"),
    WorkspaceMode.ISOLATED: _COPY.format(holding=", as it is committed"),
    WorkspaceMode.SHARED: _COPY.format(holding=", with any work that its owner has not committed"),
    WorkspaceMode.READ_ONLY: "The working folder is read-only. Give changes as a diff.",
}
_MACHINE = (
    "Commands run in a sandbox that nothing can lift, so never ask to escalate. Its HOME, its "
    "$TMPDIR and any server that you start are this conversation's own, and last between commands."
)


class Workspace:
    def __init__(
        self,
        shelf: Shelf,
        site: Site,
        settings: CodexSettings,
        pool: SandboxPool,
        hooks: TurnHooks,
        greeting: Json,
    ) -> None:
        self.folder = site.project.folder
        self.is_elsewhere = self.folder != settings.workspace.resolve()
        """Whether a saved thread has kept the scope in another project than the peer's."""
        self._shelf = shelf
        self._site = site
        self._settings = settings
        self._masks: list[tuple[Path, int]] | None = None
        self.files = Copied(shelf, site, settings.workspace_mode, self._halt)
        self._mounts = mounts = self.files.mounts
        self.cwd = mounts.cwd
        places = {"cwd": self.cwd, "userHomeDir": mounts.home.target, "tempDir": mounts.temp.target}
        self.sandbox = Sandbox(
            shelf.scope,
            self,
            hooks,
            greeting=greeting | {name: path.as_uri() for name, path in places.items()},
            launcher=site.policy.launcher,
            pool=pool,
            settings=settings,
        )

    async def whereabouts(self) -> str:
        """The folder by its name alone, and the branch that the operator has checked out."""
        repository = await self._site.project.open()
        branch = await repository.current_branch() if repository else None
        return f"{self.folder.name}, on the branch {short(branch)}" if branch else self.folder.name

    def instructions(self) -> str:
        site = self._site
        parts = (_FILES[self._settings.workspace_mode], f"{_MACHINE} {self._network()}")
        return "\n\n".join([*parts, site.instructions.read()]).strip()

    async def begin_turn(self) -> str:
        """Bring the files up to date. Returns what the model should know of them, if anything."""
        if self._masks is not None and (
            self.sandbox.disk_full or self._masks != self._site.policy.masks()
        ):
            await self._halt()
        note = await self.files.begin_turn()
        self.sandbox.begin_turn()
        return note

    async def end_turn(
        self, people: Sequence[Person] = (), *, patched: bool = False, patience: float = 10
    ) -> bool:
        """Whether the turn changed files of the scope's own, as far as `patience` seconds show."""
        if not await self.sandbox.end_turn():
            return False
        return await self.files.end_turn(people, patched=patched, patience=patience)

    def written(self, patched: Iterable[str]) -> list[str]:
        """What the last turn changed, from the project's top."""
        top = self._mounts.project.target
        # Once: a compaction is a turn that does not look.
        found, self.files.written = self.files.written, set()
        return sorted({*found, *(path.removeprefix(f"{top}/") for path in patched)})

    async def stop(self, people: Sequence[Person] = ()) -> None:
        """End every process of the scope."""
        await self._halt()
        with anyio.move_on_after(2):  # Another process may hold the scope's lock.
            await self.end_turn(people, patience=0.5)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self.sandbox.close()
            with suppress(SetupError, OSError):
                await self.stop()

    async def take_in(self, name: str, content: bytes) -> Path:
        """Put a file into the scope's temporary folder. Returns where its commands find that."""
        shelf, draft = self._shelf, self._shelf.notes / "attachment"
        with writing(shelf.state):
            shelf.temp.mkdir(mode=0o700, parents=True, exist_ok=True)
            allowed = self._settings.max_disk - await disk.size_of([shelf.temp])
            if len(content) > min(allowed, disk.spare_space(shelf.state)):
                remedy = "Have Codex clear its $TMPDIR, or ask the operator for more space."
                raise SetupError("There is no room here for the attached file", remedy)
            write_whole(draft, content)
            draft.replace(shelf.temp / name)  # A rename follows no link that a command has left.
        return self._mounts.temp.target / name

    async def provide(self) -> SandboxSpec:
        shelf = self._shelf
        with writing(shelf.state):
            shelf.temp.mkdir(parents=True, exist_ok=True)
            shelf.home.mkdir(parents=True, exist_ok=True)
            for folder in (shelf.temp, shelf.home):
                folder.chmod(0o700)
            with suppress(FileExistsError), (shelf.home / ".gitconfig").open("x") as file:
                file.write(f"[user]\n\tname = {NAME}\n\temail = {EMAIL}\n")
        self._masks = self._site.policy.masks()
        return await self.files.provide()

    async def _halt(self) -> None:
        self._masks = None
        await self.sandbox.stop()

    def _network(self) -> str:
        if self._settings.network:
            return "The network is open."
        reach = ", ".join(self._settings.allow_hosts) or "no host"
        return f"HTTPS reaches {reach}. For another, the operator must add --allow-host NAME."
