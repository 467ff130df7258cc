"""What is done to a copy that no turn is using. `Workspace` says what each step is for."""

from collections.abc import Callable, Sequence

import anyio

from connector_codex.runtime.workspace.current import CurrentTask, Stop


async def remove_if_delivered(current: CurrentTask, *, dry_run: bool) -> Sequence[str] | None:
    if not current.saved:
        return ()
    task, work = current.task, await current.read()
    if work.aside or work.history.unfinished or work.conflicts or work.is_backport:
        return None
    if not await current.is_delivered(work):
        # With no note of an earlier `apply`, only the work itself counts as being there.
        # With it, the undoing of applied work counts as work.
        for each in dict.fromkeys([(), task.applied]):
            plan = await current.applier.plan(task.but(applied=each), work)
            if plan.changes or plan.conflicts:
                return None
    ignored = await current.checkout.ignored_results(task) if current.checkout.exists else []
    if not dry_run:
        await current.remove()
    return ignored


async def prepare_as_spare(current: CurrentTask) -> None:
    if not current.checkout.exists:
        return await current.make_copy(anyio.lowlevel.checkpoint)
    await current.update_spare()
    if current.now.ignored_copies != current.task.ignored_copies:
        await current.renew_ignored(anyio.lowlevel.checkpoint)
    return None


async def remove_if_untouched(
    current: CurrentTask, stop: Stop, is_still_idle: Callable[[], bool], *, needs_room: bool
) -> None:
    task, work = current.task, await current.read()
    has_moved = work.history.head != task.start.commit or work.history.on != task.on
    if work.files != task.start.files or has_moved or work.aside or work.history.unfinished:
        return
    is_default = task.base.ref == (await current.bases.default(current.now)).ref
    only_caches = await current.checkout.holds_only_caches(task, counts_tagged=needs_room)
    if only_caches and is_still_idle():
        await stop()
        if is_still_idle():
            await (
                current.remove()
                if is_default and not task.base.is_chosen
                else current.checkout.remove()
            )
