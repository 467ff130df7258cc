"""Opening a task whose record is an earlier release's, or that has lost its record or its objects.

There are three sources, from the best to the worst:

1. The backup of the record, which the store keeps with the task's objects.
2. The `record.json` of release 0.2.0, which names the same commits and trees by other words.
3. The copy's own history and the task's branch. That is all that release 0.1.0 left.

None of the copy's changes is lost by any of them.
"""

import json
import os
import stat
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import structlog

from connector_codex.runtime.git import EMAIL, GitFailed
from connector_codex.runtime.workspace.checkout import Unreadable
from connector_codex.runtime.workspace.current import CurrentTask
from connector_codex.runtime.workspace.objects import PEER_EMAIL, CommitId, ObjectStore
from connector_codex.runtime.workspace.project import with_uncommitted
from connector_codex.runtime.workspace.repository import PREFIX, short
from connector_codex.runtime.workspace.task import Base, Branch, Revision, ScopePaths, Task
from connector_codex.runtime.workspace.work import TaskChanges, carry, read_work
from connector_codex.state import write_whole

log = structlog.get_logger()


async def open_task(current: CurrentTask) -> None:
    """Leave the scope with a whole task, or with none if it has neither a copy nor a branch."""
    store, paths = current.store, current.paths
    anchor = store.kept(paths.store_ref)
    if not (current.saved and anchor):
        record = released_record(paths)
        if anchor and record.get("footing"):
            await _from_format_2(current, record)
        elif anchor and (backup := await _backup(store, anchor)):
            await _from_backup(current, backup)
        else:
            await _from_history(current, record)
    (paths.records / "record.json").unlink(missing_ok=True)


def released_record(paths: ScopePaths) -> dict[str, Any]:
    """The record that release 0.2.0 kept, or nothing."""
    with suppress(OSError, ValueError, TypeError):
        if "workspace" in (
            record := dict(json.loads((paths.records / "record.json").read_bytes()))
        ):
            return record
    link = paths.state / "checkouts" / paths.scope / "repository"
    return {"workspace": str(link.readlink())} if link.is_symlink() else {}


def move_checkouts(state: Path) -> None:
    """Put 0.1.0's checkouts among the copies. Each step is a rename, or can be repeated."""
    for link in state.glob("checkouts/[!~]*/repository"):
        paths, files = ScopePaths(state, link.parent.name), link.with_name("work")
        if files.exists():
            remove_placeholders(files)
            write_whole(paths.records / "record.json", json.dumps(released_record(paths)))
            paths.copy.parent.mkdir(exist_ok=True)
            files.rename(paths.copy)
        link.unlink()
        with suppress(OSError):
            link.parent.rmdir()
    with suppress(OSError):
        (state / "checkouts").rmdir()


def remove_placeholders(folder: Path) -> None:
    """Delete the empty files and folders, marked by the sticky bit, that 0.1.0 mounted over."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in [*entries]:
            status = entry.stat(follow_symlinks=False)
            with suppress(OSError):
                if status.st_mode & stat.S_ISVTX and stat.S_ISDIR(status.st_mode):
                    remove_placeholders(Path(entry))
                    Path(entry).rmdir()
                elif status.st_mode & stat.S_ISVTX and not status.st_size:
                    Path(entry).unlink()


async def _backup(store: ObjectStore, anchor: CommitId) -> Task | None:
    with suppress(ValueError):
        (commit,) = await store.log(anchor, since=[], most=1)
        return Task.model_validate(json.loads(commit.message))
    return None


async def _from_backup(current: CurrentTask, backup: Task) -> None:
    """The backup is written only when the task's objects change, so the rest may be out of date."""
    copies = dict.fromkeys(current.now.ignored_copies, "") | backup.ignored_copies
    folder = str(current.project.folder)
    await _save(current, backup.but(folder=folder, is_edited=True, ignored_copies=copies))


async def _save(current: CurrentTask, task: Task) -> None:
    """Write the copy's ignore rules too, or what they hid would pass for work."""
    await current.checkout.set_ignores(task, current.now)
    await current.save(task)


async def _from_format_2(current: CurrentTask, record: dict[str, Any]) -> None:
    """In 0.2.0 the operator's uncommitted work was in a copy's files, and not in its HEAD."""
    store, checkout, footing = current.store, current.checkout, record["footing"]
    fork, committed, quiet = footing["fork"], footing["base"], footing["quiet"]
    if (move := record.get("pending")) and checkout.exists:
        await checkout.write_files(move["before"], move["after"])

    async def revision(commit: CommitId, files: str) -> Revision:
        tree = await store.replace_paths(await store.tree_of(CommitId(files)), quiet, commit)
        return Revision.model_validate(
            {"commit": await with_uncommitted(store, commit, tree), "files": files}
        )

    known = [committed, *([move["had"]] if move else [])]
    task = (await current.new_task(await _base_at(current, fork))).but(
        given=await revision(fork, footing["origin"]),
        committed=committed,
        start=await revision(committed, footing["start"]),
        shown=await store.empty_commit(*known),
        applied=tuple(filter(None, [record.get("applied")])),
        credits=tuple(record.get("credits", ())),
        # Its fingerprints were taken another way. `/sync` finds any package that is missing.
        ignored_copies={p: current.now.ignored_copies.get(p, "") for p in record.get("extras", {})},
        size=record.get("size", 0),
        is_edited=record.get("edited", False),
    )
    if record.get("branch"):
        tip = record.get("tip")
        forks = await store.merge_bases(tip, fork) if tip else []
        task = task.but(branch=Branch(ref=record["branch"], tip=tip, fork=next(iter(forks), fork)))
    current.saved = None
    work = None
    with suppress(Unreadable):
        as_it_was = Revision(commit=move["had"] if move else committed, files=task.start.files)
        work = await read_work(task.but(start=as_it_was), checkout, store)
    if not (work and checkout.exists) or work.history.unfinished or work.files != work.on_disk:
        return await _save(current, task)
    # A stash or a clean may have taken the operator's work out, which was no change of the task's.
    bare = await store.replace_paths(committed, quiet, task.start.files)
    restored = await store.merge_taking_theirs(bare, task.start.files, work.files)
    commits = await carry(work.commits, as_it_was.commit, task.start, store)
    await current.move(task, replace(work, files=restored, commits=commits), known=known)
    return None


async def _from_history(current: CurrentTask, record: dict[str, Any]) -> None:
    store, checkout, now, lost = current.store, current.checkout, current.now, current.saved
    ref = await _branch_of(
        current, lost.branch.ref if lost and lost.branch else record.get("branch")
    )
    if not (checkout.exists or ref):
        current.saved = None
        return current.paths.delete_task()
    log.warning("task.rebuilt", scope=current.paths.scope)
    default = await current.bases.default(now)
    head = tip = now.refs[ref] if ref else None
    await current.project.history.copy_in(*filter(None, [tip]))
    if checkout.exists:
        recent = (await store.git("rev-list", "--max-count=500", default.commit)).split()
        history = await checkout.read_history(
            [*map(CommitId, recent)]
        ) or await checkout.read_history([])
        head = (history and history.head) or tip
    hinted = lost.base.commit if lost else (record.get("footing") or {}).get("fork")
    if hinted:
        with suppress(GitFailed):
            await current.project.history.copy_in(hinted)
    fork = (
        hinted
        if hinted and await store.present([hinted])
        else await _fork_of(current, head, default)
    )
    base = lost.base.but(commit=fork) if lost else await _base_at(current, fork)

    commits = await store.log(head, since=[fork]) if head else []
    committed = fork
    for each in commits:
        if (tip and await store.contains(tip, each.id)) or (lost and each.id == lost.committed):
            committed = each.id
    rebaser, given = current.rebaser, await current.rebaser.revision_of(fork)
    current.saved = None
    task = await current.new_task(base)
    if uncommitted := [each for each in commits if each.email == PEER_EMAIL]:
        tree = await store.merge_taking_theirs(
            uncommitted[-1].parents[0], uncommitted[-1].tree, fork
        )
        given = await rebaser.revision_of(await with_uncommitted(store, fork, tree))
    elif checkout.exists and not lost:
        # No commit says what the operator had left uncommitted. Whatever both have is theirs.
        on_disk = await checkout.read_files(given.files, {}, now.ignored_copies)
        bare, work = task.but(given=given, start=given), TaskChanges(files=on_disk, on_disk=on_disk)
        both = await rebaser.held_by(task.given.files, bare, work, given.files)
        given = await rebaser.with_files(task.given, fork, both)
    start = await rebaser.start_for(fork, given, committed)
    if ref:
        current.branches.claim(ref, [*current.branches.owners(ref), current.paths.scope], base)
    opened = [*(await current.bases.open_refs(now, base)).values()]
    await current.project.history.copy_in(*opened)
    shown = [start.commit, committed, *(each.id for each in uncommitted), *opened]
    await _save(
        current,
        task.but(
            given=given,
            committed=committed,
            start=start,
            shown=await store.empty_commit(*shown),
            branch=Branch(ref=ref, tip=committed, fork=fork) if ref else None,
            is_edited=True,
            credits=lost.credits if lost else (),
            ignored_copies=dict.fromkeys(now.ignored_copies, "")
            | (lost.ignored_copies if lost else {}),
            size=lost.size if lost else 0,
        ),
    )
    return None


async def _branch_of(current: CurrentTask, recorded: str | None) -> str | None:
    """The scope's branch. Release 0.1.0 named it after the scope, and noted no owner."""
    now, scope, owners = current.now, current.paths.scope, current.branches.owners
    if recorded:
        return recorded if recorded in now.refs and owners(recorded) in ([], [scope]) else None
    if (ref := PREFIX + scope) not in now.refs or owners(ref):
        return None
    await current.project.history.copy_in(now.refs[ref])
    commits = await current.store.log(now.refs[ref], since=[now.head])
    return ref if any(each.email == EMAIL for each in commits) else None


async def _fork_of(current: CurrentTask, head: CommitId | None, default: Base) -> CommitId:
    """The newest commit beneath `head` that is the project's own."""
    if head is None:
        return default.commit
    commits = await current.store.log(head, since=[default.commit], most=500)
    for each in reversed(commits):
        is_a_plain_folder = each.email == PEER_EMAIL and not each.parents
        if is_a_plain_folder or await current.bases.is_the_projects(each.id, current.now):
            return each.id
    if forks := await current.store.merge_bases(head, default.commit):
        return forks[0]
    raise Unreadable(
        "This conversation's copy has lost its record, and shares no history with the project",
        "Ask the operator to take what is needed from the state folder's copies/, then /discard.",
    )


async def _base_at(current: CurrentTask, fork: CommitId) -> Base:
    """Name the branch that a task began on, which no earlier release recorded."""
    now, repository = current.now, current.project.upstream
    default = await current.bases.default(now)
    if repository and not await current.store.contains(default.commit, fork):
        with suppress(GitFailed):
            listing = ("for-each-ref", "--format=%(refname)", f"--contains={fork}", "refs/heads")
            refs = [
                ref
                for ref in (await repository.git(*listing)).split()
                if not ref.startswith(PREFIX)
            ]
            if len(refs) == 1 and not current.bases.fixed:
                return Base(commit=fork, ref=refs[0], name=short(refs[0]))
            if refs:
                return Base(commit=fork, name=fork[:7])
    return default.but(commit=fork)
