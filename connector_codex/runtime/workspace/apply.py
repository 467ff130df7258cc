"""The second way home: merging a task's work into the operator's own files.

Every new file is first written to a staging folder beside them, with a backup of each file that it
replaces. Only then do the files change, each by one rename. So a full disk changes nothing, any
other failure is undone, and a crash leaves each file whole for the next `apply` to go on from.
"""

import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio

from connector_codex import locks
from connector_codex.errors import SetupError
from connector_codex.runtime import secret_files
from connector_codex.runtime.git import GitFailed, terminated
from connector_codex.runtime.protected import GUARDED_NAMES, Protected
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.names import beneath
from connector_codex.runtime.workspace.objects import GITLINK, Entries, TreeId
from connector_codex.runtime.workspace.project import Project, Snapshot, with_known_modes
from connector_codex.runtime.workspace.rebase import Rebaser
from connector_codex.runtime.workspace.task import Task
from connector_codex.runtime.workspace.work import TaskChanges
from connector_codex.system import disk
from connector_codex.system.paths import links_on_the_way, real, within

STAGING = ".cotal-codex-apply"

_OF_A_REPOSITORY = ("head", "config", "commondir", "objects", "refs", "hooks")


class NotApplied(SetupError):
    def __init__(self, why: str, remedy: str) -> None:
        super().__init__(f"Nothing was applied: {why}", remedy)
        self.why = why


@dataclass(frozen=True)
class ApplyPlan:
    """What an `apply` would do to the operator's folder as it was just read."""

    result: TreeId
    landed: TreeId
    """The task's `given` files, with what the project's history has had of the task."""
    changes: Entries
    conflicts: tuple[str, ...]
    seen: Mapping[str, object]
    """What each path was on the disk before it was read."""
    readable: Collection[str]


@dataclass(frozen=True)
class Applier:
    project: Project
    protected: Protected
    now: Snapshot

    async def plan(self, task: Task, work: TaskChanges) -> ApplyPlan:
        project, store, given = self.project, self.project.store, task.given.files
        states = dict.fromkeys([work.files, task.start.files, *task.applied])
        entries: dict[str, str | None] = {}
        for state in states:
            entries = await store.changes(state, given) | entries
        for path, entry in (await store.changes(given, work.files)).items():
            entries[path] = entry or entries[path]
        # To a merge that saw only the task's paths, a file that was moved would look deleted.
        moved: set[str] = set()
        for state in dict.fromkeys([given, task.start.files, *task.applied]):
            renames = await store.renames(state, self.now.folder.files)
            moved |= {renames[path] for path in renames.keys() & entries} - entries.keys()
        entries |= dict.fromkeys(moved)
        seen = {path: _identity(project.top / path) for path in entries}
        async with store.temp_dir() as folder:
            git = project.git_on_folder(self.now.settings, folder / "index")
            await git("read-tree", given)
            theirs = await project.read_files(entries, git)
        as_given = await store.changes(await store.write(dict.fromkeys(entries), given), given)
        modes = {path: entry.split()[0] for path, entry in (entries | as_given).items() if entry}
        theirs = with_known_modes(theirs, modes, self.now.settings)
        gitlinks = {p: e for p, e in as_given.items() if e and e.startswith(GITLINK)}
        folder_now = await store.write(dict.fromkeys(entries) | gitlinks | theirs, given)

        rebaser = Rebaser(project, self.now)
        landed = await rebaser.landed(task, work, self.now.head)
        ancestor = await rebaser.held_by(folder_now, task, work, landed.files)
        merged = await store.merge(ancestor, work.files, folder_now)
        changes = await store.changes(folder_now, merged.tree)
        conflicts = tuple(sorted({*merged.conflicts, *moved.intersection(changes)}))
        return ApplyPlan(merged.tree, landed.files, changes, conflicts, seen, theirs.keys())

    def check(self, plan: ApplyPlan) -> None:
        """Raise `NotApplied` unless every change can be made."""
        changes = plan.changes
        for path in sorted({*changes, *plan.conflicts}):
            if why := self._why_not(path, changes):
                raise NotApplied(f"{names.listed([path])} {why}", "Use /commit instead.")
        if obstacles := [*self._obstacles(plan)]:
            raise NotApplied(
                f"{names.listed(obstacles, 3)} is in the way", "Move it, or use /commit."
            )
        if plan.conflicts and self.project.mirror:
            raise NotApplied(
                f"{names.listed(plan.conflicts)} in the folder differs from the task's base",
                "Check out that base and pull, send /sync in that conversation, and apply again.",
            )
        if plan.conflicts:
            raise NotApplied(
                f"the folder has other changes to {names.listed(plan.conflicts)}",
                "Send /sync in that conversation, and then apply again. If those changes are to "
                "work that was applied before, commit them first.",
            )

    async def write(self, plan: ApplyPlan) -> None:
        project, changes = self.project, plan.changes
        staging = project.folder / STAGING
        written = [path for path, entry in changes.items() if entry]
        with await locks.wait_to_claim(project.store.path / "apply.lock"):
            await disk.remove(staging)
            try:
                staging.mkdir(mode=0o700)
                (staging / ".gitignore").write_text("*\n")
                async with project.store.temp_dir() as folder:
                    git = project.git_on_folder(self.now.settings, folder / "index")
                    await git("read-tree", plan.result)
                    prefix = f"--prefix={staging}/new/"
                    await git("checkout-index", prefix, "-z", "--stdin", stdin=terminated(written))
                await disk.flush(staging / "new", written)
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(self._swap, plan, staging)
                    await disk.flush(project.top, changes)
            except (GitFailed, OSError) as error:
                why = error.cause if isinstance(error, GitFailed) else error.strerror
                raise NotApplied(f"{why}", "Make room on the disk, or use /commit.") from error
            finally:
                with anyio.CancelScope(shield=True):
                    await disk.remove(staging)

    async def needing_review(
        self, task: Task, work: TaskChanges, is_obeyed: Callable[[str], bool]
    ) -> dict[str, str]:
        """The changed paths that must not reach the folder unless a person asks, each with why."""
        project, store = self.project, self.project.store
        changes = await store.changes(task.given.files, work.files)
        linked = await self._guarded_links(task.given.files) if changes else {}
        found = {}
        for path in changes:
            if not beneath(path, [project.selection.inner]):
                found[path] = "is outside the workspace"
            elif why := self.protected.why_guarded(project.top, path) or self._why_not(
                path, changes
            ):
                found[path] = why
            elif is_obeyed(path):
                found[path] = "instructs every conversation"
            elif link := next((k for k in linked if within(project.top / path, linked[k])), None):
                found[path] = f"is what {names.listed([link])} links to"
            elif {*names.INSTALLED} & {*path.split("/")} or secret_files.is_settings(path):
                found[path] = "is loaded by your own tools"
            elif secret_files.is_secret(path):
                found[path] = "has the name of a credential"
            elif self._is_part_of_a_repository(path, changes):
                found[path] = "is part of a git repository, whose settings git would obey"
        return found

    async def _guarded_links(self, files: TreeId) -> dict[str, list[Path]]:
        """The project's links that have a guarded name, each with the places that it leads by."""
        top = self.project.top
        return {
            path: [real(top / path), *links_on_the_way(top / path)]
            for path, entry in (await self.project.store.entries(files)).items()
            if entry.startswith("120000") and GUARDED_NAMES.intersection(path.lower().split("/"))
        }

    def _is_part_of_a_repository(self, path: str, changes: Entries) -> bool:
        """Git takes any folder with a HEAD, and `objects` or `commondir`, for a repository."""
        parts = path.split("/")
        for depth in (at for at, part in enumerate(parts) if part.lower() in _OF_A_REPOSITORY):
            folder = "".join(f"{part}/" for part in parts[:depth])
            new = {p.removeprefix(folder).split("/")[0] for p in changes if p.startswith(folder)}
            with suppress(OSError):
                new.update(each.name for each in (self.project.top / folder).iterdir())
            present = {name.lower() for name in new}
            if "head" in present and present & {"objects", "commondir"}:
                return True
        return False

    def _why_not(self, path: str, changes: Entries) -> str | None:
        project, place = self.project, self.project.top / path
        folder = next(each for each in place.parents if os.path.lexists(each))
        if {".git", ".cotal", STAGING} & {
            *path.lower().split("/")
        } or project.selection.is_withheld(path):
            return "belongs to git or to the peer"
        if (changes.get(path) or "").startswith(GITLINK):
            return "is a submodule"
        if real(place.parent) != place.parent and not beneath(names.parent(path), changes):
            return "is behind a link in your folder"
        if within(place, map(real, self.protected.trusted)):
            return "is named by --protect, or is run or loaded by the peer"
        if folder.is_dir() and not os.access(folder, os.W_OK | os.X_OK):
            return "is in a folder that you cannot write to"
        return None

    def _obstacles(self, plan: ApplyPlan) -> Iterator[str]:
        """What stands where a file is to go, and is not known to be replaceable."""
        top, changes = self.project.top, plan.changes
        gone = {path for path, entry in changes.items() if not entry}
        for path in (path for path, entry in changes.items() if entry):
            if beneath(names.parent(path), gone):
                continue
            place = top / path
            above = next(each for each in place.parents if os.path.lexists(each))
            found = [] if above.is_dir() else [above]
            if place.is_dir() and not place.is_symlink():
                found += (
                    each for each in place.rglob("*") if each.is_symlink() or not each.is_dir()
                )
            elif os.path.lexists(place) and path not in plan.readable:
                found.append(place)
            yield from (
                each for each in map(self.project.selection.relative, found) if each not in gone
            )

    def _swap(self, plan: ApplyPlan, staging: Path) -> None:
        top, changes = self.project.top, plan.changes
        backups = {
            path: staging / str(n) for n, path in enumerate(changes) if path in plan.readable
        }
        for path, backup in backups.items():
            shutil.copy2(top / path, backup, follow_symlinks=False)
            if changes[path]:
                _keep_permissions(top / path, staging / "new" / path)
        if moved := [
            p for p, was in plan.seen.items() if p in changes and _identity(top / p) != was
        ]:
            raise NotApplied(f"{names.listed(moved)} changed meanwhile", "Apply again.")
        with ExitStack() as undo:
            for path in sorted(changes, key=lambda path: changes[path] is not None):
                if changes[path]:
                    _put(staging / "new" / path, top / path)
                else:
                    _delete(top / path, top)
                if path in backups:
                    undo.callback(_put, backups[path], top / path)
                else:
                    undo.callback(_delete, top / path, top)
            undo.pop_all()


def _put(source: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    if place.is_dir() and not place.is_symlink():
        for folder, _, _ in os.walk(place, topdown=False):  # It holds only empty folders.
            Path(folder).rmdir()
    source.replace(place)


def _delete(place: Path, top: Path) -> None:
    """Remove a file, and as git does, the folders that it leaves empty."""
    place.unlink(missing_ok=True)
    with suppress(OSError):
        for folder in place.parents[: len(place.parents) - len(top.parents) - 1]:
            folder.rmdir()


def _keep_permissions(old: Path, new: Path) -> None:
    """Git knows only whether a file is a program. The rest of its mode is the operator's."""
    before, after = old.lstat().st_mode, new.lstat().st_mode
    if stat.S_ISREG(before) and stat.S_ISREG(after):
        mode = stat.S_IMODE(before)
        if (before ^ after) & stat.S_IXUSR:
            mode = mode | (mode & 0o444) >> 2 if after & stat.S_IXUSR else mode & ~0o111
        new.chmod(mode)


def _identity(place: Path) -> object:
    with suppress(OSError):
        seen = place.lstat()
        return seen.st_ino, seen.st_size, seen.st_ctime_ns
    return None
