"""A scope's workspace as the host sees it: its files, its sandbox, and the turns in between."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import anyio

from connector_codex.app_server import Json
from connector_codex.errors import SetupError
from connector_codex.runtime.faults import writing
from connector_codex.runtime.git import EMAIL, NAME
from connector_codex.runtime.sandbox.machine import Fleet, Machine, Minder, Provision
from connector_codex.runtime.sandbox.plan import Mount
from connector_codex.runtime.sandbox.policy import HOME
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.copied import Copied, Person
from connector_codex.runtime.workspace.record import Shelf
from connector_codex.runtime.workspace.repository import short
from connector_codex.runtime.workspace.shared import Shared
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
    WorkspaceMode.SHARED: (
        "The working folder is shared with the whole team. Other conversations read and change its "
        "files, perhaps while you work, so put nothing private there and leave their changes be. "
        "Its .git is yours alone: commits there reach nobody, and a stash or a reset moves "
        "everyone's files."
    ),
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
        fleet: Fleet,
        minder: Minder,
        greeting: Json,
    ) -> None:
        self.folder = site.project.folder
        self.is_elsewhere = self.folder != settings.workspace.resolve()
        """Whether a saved thread has kept the scope in another project than the peer's."""
        self._shelf = shelf
        self._site = site
        self._settings = settings
        self._minder = minder
        self._masks: list[tuple[Path, int]] | None = None
        self.files: Copied | Shared
        if settings.workspace_mode is WorkspaceMode.SHARED:
            self.files = Shared(shelf, site, self._halt)
        else:
            self.files = Copied(shelf, site, settings.workspace_mode, self._halt)
        launcher = site.policy.launcher
        self.cwd = site.policy.cwd(self.files.mount)
        places = {
            "cwd": self.cwd,
            "userHomeDir": launcher.seen_at(Mount(shelf.home, HOME, "write")),
            "tempDir": launcher.seen_at(Mount(shelf.temp, Path("/tmp"), "write")),
        }
        self.machine = Machine(
            shelf.scope,
            self,
            minder,
            greeting=greeting | {name: path.as_uri() for name, path in places.items()},
            launcher=launcher,
            fleet=fleet,
            settings=settings,
        )

    async def whereabouts(self) -> str:
        """The folder by its name alone, and the branch that the operator has checked out."""
        repository = await self._site.guard.repository()
        branch = await repository.current_branch() if repository else None
        return f"{self.folder.name}, on the branch {short(branch)}" if branch else self.folder.name

    def instructions(self) -> str:
        site = self._site
        parts = (_FILES[self._settings.workspace_mode], f"{_MACHINE} {self._network()}")
        return "\n\n".join([*parts, site.instructions.read(site.guard.is_genuine)]).strip()

    async def begin_turn(self) -> str:
        """Bring the files up to date. Returns what the model should know of them, if anything."""
        if self._masks is not None and (
            self.machine.is_cramped or self._masks != self._site.policy.masks()
        ):
            await self._halt()
        note = await self.files.begin_turn()
        self.machine.begin_turn()
        return note

    async def end_turn(
        self, people: Sequence[Person] = (), *, patched: bool = False, patience: float = 10
    ) -> bool:
        """Whether the turn changed files of the scope's own, as far as `patience` seconds show."""
        if not await self.machine.end_turn():
            return False
        await self._sweep()
        return await self.files.end_turn(people, patched=patched, patience=patience)

    def written(self, patched: Iterable[str]) -> list[str]:
        """What the last turn changed, from the project's top. In a shared one, only patches."""
        top = self._site.policy.launcher.seen_at(self.files.mount)
        found: set[str] = set()
        if isinstance(self.files, Copied):  # Once: a compaction is a turn that does not look.
            found, self.files.written = self.files.written, set()
        return sorted({*found, *(path.removeprefix(f"{top}/") for path in patched)})

    async def stop(self, people: Sequence[Person] = ()) -> None:
        """End every process of the scope."""
        await self._halt()
        with anyio.move_on_after(2):  # Another process may hold the scope's lock.
            await self.end_turn(people, patience=0.5)
        await self._sweep()

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self.machine.close()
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
        return self._site.policy.launcher.seen_at(Mount(shelf.temp, Path("/tmp"), "write")) / name

    async def provide(self) -> Provision:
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

    async def admit(self) -> None:
        await self._site.guard.admit(self, lambda: self.machine.may_write)

    async def _halt(self) -> None:
        self._masks = None
        await self.machine.stop()

    async def _sweep(self) -> None:
        if moved := await self._site.guard.sweep():
            self._minder.tell(
                f"Moved aside, because such names are the operator's: {names.listed(moved)}."
            )

    def _network(self) -> str:
        if self._settings.network:
            return "The network is open."
        reach = ", ".join(self._settings.allow_hosts) or "no host"
        return f"HTTPS reaches {reach}. For another, the operator must add --allow-host NAME."
