"""The commands on a task, once it is locked. `Workspace` says what each is for."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

import anyio

from connector_codex.errors import SetupError
from connector_codex.runtime.git import GitFailed
from connector_codex.runtime.sandbox import views
from connector_codex.runtime.workspace import names, upgrade
from connector_codex.runtime.workspace.branch import Person
from connector_codex.runtime.workspace.checkout import Renewal, Unreadable
from connector_codex.runtime.workspace.commit import BranchUpdater
from connector_codex.runtime.workspace.current import CurrentTask, Stop
from connector_codex.runtime.workspace.diff import diff
from connector_codex.runtime.workspace.outcomes import (
    Applied,
    Committed,
    Diffed,
    Discarded,
    Patched,
    Started,
    Synced,
    aside_of,
    outcome_of,
)
from connector_codex.runtime.workspace.patch import patch_of
from connector_codex.runtime.workspace.repository import PREFIX, short
from connector_codex.runtime.workspace.work import ModelNeeded, TaskChanges
from connector_codex.system import disk
from connector_codex.system.paths import real


async def show_diff(current: CurrentTask, *, stat: bool, path: str) -> Diffed:
    now, work = current.now, await current.read() if current.saved else None
    old = new = now.folder.files
    if work:
        old, new = current.task.given.files, work.files
    if current.is_shared and work:
        onto = await current.compare(current.task, work, await current.bases.default(now))
        new = (await current.rebaser.rebase(current.task, work, onto))[1].files
    if (current.is_read_only and not current.project.mirror) or current.is_shared:
        old = (await current.rebaser.revision_of(now.head)).files
        new = new if current.is_shared else now.folder.files
    patch = await diff(current.project, old, new, stat=stat, path=path)
    return Diffed(patch=patch, **await outcome_of(current, work))


async def make_patch(current: CurrentTask, *, limit: int) -> Patched:
    if current.is_shared:
        cause = "There is no patch, because the workspace is shared and has the work already"
        raise SetupError(cause, "/diff shows what is uncommitted there.")
    if not current.saved:
        return Patched()
    try:
        work = await current.finished_work()
    except ModelNeeded as needed:  # Only `/commit` and `/sync` go on to the model.
        raise SetupError(needed.cause, needed.remedy) from needed
    return Patched(
        content=await patch_of(current.project, current.task, work.files, limit=limit),
        commit=current.task.base.commit[:10] if current.project.repository else None,
        **await outcome_of(current, work),
    )


async def commit(updater: BranchUpdater, branch: str | None, message: str, by: Person) -> Committed:
    current = updater.current
    if not current.saved:
        return Committed()
    await current.refuse_unfinished(work := await current.read())
    published = await updater.commit(work, branch, message, by)
    return Committed(
        published=published,
        leaves_changes=not published
        and work.files != current.task.given.files
        and current.task.is_edited,
        is_unsigned=current.now.is_on("commit.gpgsign"),
        **await outcome_of(current, work),
    )


async def sync(current: CurrentTask, stop: Stop, tell_of: Callable[[Renewal], None]) -> Synced:
    bases, now = current.bases, current.now
    if not current.saved:
        return Synced(base=(await bases.default(now)).name, renewed=await _renew(current, stop))
    if not current.checkout.exists:
        await current.make_copy(anyio.lowlevel.checkpoint)
    before = current.task
    await current.refuse_unfinished(work := await current.read())
    base = await bases.latest(before.base, now) or await bases.default(now)
    task, work = await current.with_reviews(work, base)
    if not work.conflicts:  # Else the markers would be merged in their turn.
        task, work = await current.rebaser.rebase(
            task, work, await current.compare(task, work, base)
        )
    has_moved = task != before or work.files != work.on_disk or work.conflicts
    if has_moved or work.elsewhere:
        await current.move(task, work)
    changed = await current.store.changes(task.given.files, work.files)
    renewed = await _renew(current, stop, changed)
    lost = await current.store.lost_folders(before.given.files, task.given.files)
    written = (path for path, entry in changed.items() if entry and path not in work.conflicts)
    in_lost_folders = [path for path in written if names.beneath(names.parent(path), lost)]
    if work.conflicts:
        tell_of(renewed)
        cause = "The project's changes conflict with the work"
        if in_lost_folders:
            cause += f", and rename or delete the folder of {names.listed(in_lost_folders)}"
        raise ModelNeeded(cause, work.conflicts)
    return Synced(
        commit=base.commit[:7] if has_moved else None,
        in_lost_folders=in_lost_folders,
        renewed=renewed,
        base=base.name,
        aside=aside_of(work),
    )


async def start_task(
    current: CurrentTask, stop: Stop, named: str | None, by: Person, onto: str | None = None
) -> Started:
    old, now = current.saved, current.now
    if not (old or named):
        name = (await current.bases.default(now)).name
        return Started(base=name, renewed=await _renew(current, stop))
    base, branch = (named and await current.own_branch(named, by, onto)) or (None, None)
    if named and not base:
        base = await current.bases.named(named, now, old.base if old else None)
    base = base or await current.bases.default(now)
    work = await current.read() if old else None
    earlier = old.branch if old and old.branch and await current.branch_tip() else None
    if old and work and (work.aside or not await current.is_delivered(work)):
        is_unpushed = bool(current.project.mirror) and not old.is_published
        nothing = replace(work, files=old.start.files, conflicts=(), is_backport=False)
        is_same_base = base.ref == old.base.ref and (base.ref or base.commit == old.base.commit)
        if (
            named
            and not branch
            and work.elsewhere == base.commit
            and await current.is_delivered(nothing)
        ):
            await current.restart_keeping(base, work)
        elif named and not (branch.ref == (earlier and earlier.ref) if branch else is_same_base):
            raise _in_the_way(work, is_unpushed=is_unpushed)
        changed = await current.store.changes(old.given.files, work.files)
        renewed = await _renew(current, stop, changed, only_if_damaged=True)
        return Started(
            base=current.task.base.name,
            aside=aside_of(work),
            keeps_work=True,
            is_unpushed=is_unpushed,
            renewed=renewed,
        )
    if branch:
        owners = [*current.branches.owners(branch.ref), current.paths.scope]
        current.branches.claim(branch.ref, owners, base)
    await current.restart(base, work, branch)
    return Started(
        renewed=await _renew(current, stop),
        base=base.name,
        earlier_branch=short(earlier.ref) if earlier and not branch else None,
        continued_branch=short(branch.ref) if branch else None,
    )


async def join_branch(current: CurrentTask, stop: Stop, branch: str, base: str, by: Person) -> None:
    ref, own = f"refs/heads/{branch}", current.saved and current.saved.branch
    if not (ref.startswith(PREFIX) and ref in current.now.refs):
        raise SetupError(f"The remote has no task's branch {branch}", "Push it again.")
    if own and own.ref == ref and await current.branch_tip():
        await current.take_in_reviews()
    else:
        await start_task(current, stop, branch, by, onto=base)


async def conflicts_with_base(current: CurrentTask) -> bool:
    """Whether the branch conflicts with the newest base, and a `sync` would only add to it."""
    task, store = current.task, current.store
    base = await current.bases.latest(task.base, current.now)
    if not base or base.commit == task.base.commit:
        return False
    if not await store.contains(base.commit, task.base.commit):
        return False
    if not (await store.merge(task.base.commit, task.committed, base.commit)).conflicts:
        return False
    return not (await current.rebaser.landed(task, await current.read(), base.commit)).commit


async def note_merged(current: CurrentTask, branch: str, head: str) -> bool:
    own, upstream = current.saved and current.saved.branch, current.project.upstream
    if not (own and short(own.ref) == branch and upstream):
        return False
    # If the remote has dropped that commit, only the files can tell what was merged.
    merged = await upstream.resolve(head) or current.task.base.commit
    await current.project.history.copy_in(merged)
    own = own.but(tip=own.tip or merged, merged=merged)
    await current.save(current.task.but(branch=own, pushing=None))
    return True


async def discard(current: CurrentTask) -> Discarded:
    await _restore_views(current, anyio.lowlevel.checkpoint)
    report = Discarded(files=None)
    with suppress(Unreadable, GitFailed):  # That is one reason to discard it.
        await upgrade.open_task(current)
        if not current.saved:
            return Discarded()
        await current.finish_move()
        task, work, tip = current.task, await current.read(), await current.branch_tip()
        is_local = await current.is_on_operators_branch()
        kept = task.start if is_local or (tip and task.is_published) else task.given
        report = Discarded(
            files=sorted(await current.store.changes(kept.files, work.files)),
            ignored=await current.checkout.ignored_results(task) if current.checkout.exists else (),
            branch=short(task.branch.ref) if task.branch and (tip or is_local) else None,
            was_applied=bool(task.applied) and not current.is_shared,
            aside=aside_of(work),
        )
    await current.remove()
    return report


async def has_work(current: CurrentTask) -> bool:
    if not current.saved:
        return False
    task, work = current.task, await current.read()
    states = {work.files, task.start.files, *task.applied}
    return bool(states != {task.given.files} or work.aside or work.history.unfinished)


async def apply(current: CurrentTask) -> Applied:
    if not current.saved:
        return Applied(changes={})
    work = await current.finished_work()
    top, written = current.project.top, await current.apply(work)
    changes = {
        os.path.relpath(top / path, current.project.folder): os.path.lexists(top / path)
        and not (top / path).is_dir()
        for path in written
    }
    return Applied(changes=changes, **await outcome_of(current, work))


async def _renew(
    current: CurrentTask,
    stop: Stop,
    changed: Collection[str] = (),
    *,
    only_if_damaged: bool = False,
) -> Renewal:
    """Restore the dependencies, in the copy and outside it."""
    inside = Renewal()
    if current.saved:
        inside = await current.renew_ignored(stop, changed=changed, only_if_damaged=only_if_damaged)
    outside = await _restore_views(current, stop, changed)
    return replace(
        inside, paths=[*inside.paths, *outside.paths], lost=[*inside.lost, *outside.lost]
    )


async def _restore_views(
    current: CurrentTask, stop: Stop, changed: Collection[str] = ()
) -> Renewal:
    """If the task has `changed` which packages the project has, some may be gone on purpose."""
    home = real(current.paths.home)
    damaged = await anyio.to_thread.run_sync(views.undelete, home)
    if not damaged or any(map(names.is_manifest, changed)):
        return Renewal()
    await stop()
    folders = sorted(folder for folder in damaged if real(folder) == folder)
    lost = sorted(name for folder in folders for name in views.installed_in(folder))
    await disk.remove(*folders)
    return Renewal([f"~/{folder.relative_to(home)}" for folder in folders], lost=lost)


def _in_the_way(work: TaskChanges, *, is_unpushed: bool) -> SetupError:
    """Refuse another base. `/commit` is no way out for work that it would leave behind."""
    if work.aside:
        return SetupError(
            f"Codex has left work on {names.listed(aside_of(work))}, so nothing was changed",
            "Ask it to delete that, or to bring it onto the branch that is checked out for "
            "/commit. Or send /discard to drop all that is not committed. Then send this again.",
        )
    where = "not pushed" if is_unpushed else "on no branch"
    return SetupError(
        f"This conversation has work that is {where}, so nothing was changed",
        "Send /commit to keep it or /discard to drop it, and then this again.",
    )
