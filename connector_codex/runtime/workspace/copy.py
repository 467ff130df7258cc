"""Making a scope's copy of the project, and changing it without ever leaving it half changed."""

import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import structlog

from connector_codex.runtime.faults import writing
from connector_codex.runtime.git import GitFailed, terminated
from connector_codex.runtime.sandbox.policy import Policy
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.files import Files
from connector_codex.runtime.workspace.history import History
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.runtime.workspace.record import Footing, Move, Record, Shelf
from connector_codex.runtime.workspace.store import Store, beneath
from connector_codex.system.disk import (
    NoSpace,
    remove,
    require_spare_space,
    size_of,
    sparing_the_reserve,
)
from connector_codex.system.paths import real
from connector_codex.system.processes import run, utility

log = structlog.get_logger()

_CP = ("-RPp",) if sys.platform == "darwin" else ("-RP", "--preserve=timestamps", "--reflink=auto")
_PRIVATE = ("-name", ".env*", "!", "-type", "d", "-o", "-name", ".cotal")
_REMOTES = ("-path", "*/.git/config")
"""A dependency that was installed from git keeps its address there, perhaps with a token."""


class Copy:
    """Its callers hold the scope's lock, and `store` is a scratchpad."""

    def __init__(
        self, shelf: Shelf, record: Record, project: Project, store: Store, policy: Policy
    ) -> None:
        self.record = record
        self.project = project
        self.store = store
        self.files = Files(shelf.copy, shelf.notes / "files", store, policy)
        self.history = History(shelf.copy, store, policy)
        self._shelf = shelf
        self._policy = policy

    @property
    def scope(self) -> str:
        return self._shelf.scope

    @property
    def footing(self) -> Footing:
        assert self.record.footing
        return self.record.footing

    @property
    def exists(self) -> bool:
        return self._shelf.copy.exists()

    @property
    def is_kept(self) -> bool:
        """Whether the store holds what the footing names."""
        return self.store.keeps(f"scope-{self.scope}")

    async def make(self, footing: Footing, now: Snapshot) -> None:
        """It appears whole or not at all."""
        shelf, store, record = self._shelf, self.project.store, self.record
        require_spare_space(shelf.state)
        record.footing, record.pending, record.edited = footing, None, False
        record.applied = record.applied if record.tip else None
        await self._keep()
        async with store.draft() as draft, sparing_the_reserve(shelf.state):
            (root := draft / "copy").mkdir()
            files = Files(root, shelf.notes / "files", store, self._policy)
            history = History(root, store, self._policy)
            files.ignore(ignores := self.ignores(now))
            tags = await tags_of(self.project, footing.fork)
            await history.create(footing.base, on=now.on, tags=tags, ignores=ignores)
            await files.check_out(footing.start)
            shutil.copy2(files.index, root / ".git/index")  # It spares git reading every file.
            await history.index_as(footing.base, footing.quiet)
            for path in now.extras:
                await self._bring(path, root)
            require_spare_space(shelf.state)
            record.extras, record.size = dict(now.extras), await size_of([root])
            self.save()
            with writing(shelf.copy):
                shelf.copy.parent.mkdir(exist_ok=True)
                root.rename(shelf.copy)

    async def capture(self) -> str:
        """The files as they are now. If there is no copy, as they would be."""
        if not self.exists:
            return self.footing.start
        paths = {*await self.files.changed(), *await self._added_by_commits()}
        return await self.files.capture(self.footing.start, sorted(paths))

    async def head(self) -> str | None:
        """The model's last commit, if it has made any."""
        head = await self.history.fetch("HEAD", since=self.footing.base) if self.exists else None
        return None if head == self.footing.base else head

    async def _added_by_commits(self) -> list[str]:
        """What the model has committed is work, even if git was told to ignore it."""
        if not (head := await self.head()):
            return []
        not_work = {*self.footing.quiet, *self.record.extras}
        changes = await self.store.changes(self.footing.start, head)
        return [path for path, entry in changes.items() if entry and not beneath(path, not_work)]

    async def move(self, footing: Footing, *, head: str, files: str, to: str) -> None:
        """Stand on `footing`, with the tree `to` in place of `files`. The record says so first."""
        store, record = self.store, self.record
        record.pending = Move(
            before=await store.write(await store.changes(to, files)),
            after=await store.write(await store.changes(files, to)),
            head=head,
            had=self.footing.base,
        )
        record.footing, record.edited = footing, to != footing.start
        await self._keep()
        self.save()
        await self.finish_moving()

    async def start_over(self, footing: Footing) -> None:
        """In place of a footing that is lost. Keeping it comes last, since that marks the end."""
        self.record.footing, self.record.pending, self.record.applied = footing, None, None
        if self.exists:
            await self.files.compare_to(footing.start)
        self.save()
        await self._keep()

    async def finish_moving(self) -> None:
        """Also after a crash or a cancel, before anything else looks at the copy."""
        if not ((move := self.record.pending) and self.exists):
            return
        if move.before != move.after:
            await self.files.change(move.before, move.after)
        await self.files.compare_to(self.footing.start)
        try:
            await self.history.move_to(move.head, had=move.had, quiet=self.footing.quiet)
            if tags := await tags_of(self.project, self.footing.fork, since=move.had):
                await self.history.add_tags(tags, within=move.head)
        except GitFailed:  # The files are what counts, and that repository is the model's to break.
            log.warning("copy.history_broken", scope=self.scope)
        self.record.pending = None
        self.save()

    def stale_extras(self, now: Snapshot) -> list[str]:
        had, root = self.record.extras, self._shelf.copy
        return [
            path
            for path, sign in now.extras.items()
            if had.get(path) != sign or not os.path.lexists(root / path)
        ]

    async def renew_extras(self, now: Snapshot) -> None:
        """Nothing of the scope may be running: this is done from outside."""
        for path in self.stale_extras(now):
            require_spare_space(self._shelf.state)
            self.record.size += await self._bring(path, self._shelf.copy)
            self.record.extras[path] = now.extras[path]
            self.save()

    def ignores(self, now: Snapshot) -> str:
        paths = [*self.project.withheld, *now.extras]
        return now.ignores + terminated(map(names.as_pattern, paths), "\n")

    async def remember_applied(self, tree: str) -> None:
        self.record.applied = tree
        await self._keep()
        self.save()

    def save(self) -> None:
        self._shelf.write(self.record)

    async def _keep(self) -> None:
        footing, move = self.footing, self.record.pending
        commits = [footing.fork, footing.base, self.record.tip, move.head if move else None]
        trees = [footing.origin, footing.start, self.record.applied]
        trees += [move.before, move.after] if move else []
        await self.store.keep(f"scope-{self.scope}", filter(None, commits), filter(None, trees))

    async def _bring(self, path: str, root: Path) -> int:
        """Copy something that git ignores. Returns the bytes by which the copy has grown."""
        source, target = self.project.top / path, root / path
        if real(source.parent) != source.parent or real(target.parent) != target.parent:
            return 0
        async with self.store.draft() as draft:
            staged, old = draft / "new", draft / "old"
            done = await run(utility("cp", *_CP, source, staged, tethered=True))
            if "No space left" in done.complaint:
                raise NoSpace
            await run(utility("chmod", "-R", "u+rwX", draft))
            unwanted = ("(", *_PRIVATE, "-o", *_REMOTES, ")", "-prune", "-exec", "rm", "-rf")
            await run(utility("find", staged, "-mindepth", "1", *unwanted, "{}", "+"))
            inside = [each for each in self.project.withheld if beneath(each, [path])]
            await remove(*(staged / each.removeprefix(f"{path}/") for each in inside))
            grown = await size_of([staged])
            with suppress(OSError):  # What we cannot read, or has no place there, stays out.
                target.parent.mkdir(parents=True, exist_ok=True)
                if os.path.lexists(target) and os.path.lexists(staged):
                    target.rename(old)
                staged.rename(target)
            return max(0, grown - (0 if old.is_symlink() else await size_of([old])))


async def tags_of(project: Project, commit: str, *, since: str = "") -> Mapping[str, str]:
    """Those within its history. Build tools work a version number out of them."""
    if project.repository is None:
        return {}
    with suppress(GitFailed):  # The commit may be one of our making.
        newer = [f"--no-merged={since}"] if since else []
        if tags := await project.repository.refs(f"--merged={commit}", *newer, "refs/tags"):
            await project.lend(*tags.values())
        return tags
    return {}
