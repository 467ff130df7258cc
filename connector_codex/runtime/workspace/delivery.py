"""Bringing a scope's work home: to a branch, or into the operator's folder."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import anyio

from connector_codex.errors import SetupError
from connector_codex.runtime.git import GitFailed
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.branches import Branches
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.runtime.workspace.repository import PREFIX, Repository, short
from connector_codex.runtime.workspace.store import Commit, Entries, beneath
from connector_codex.runtime.workspace.work import Work
from connector_codex.system.paths import real, within

NOTHING_TO_COMMIT = "Nothing to commit."
MAX_MESSAGE_CHARS = 10_000

_OR_APPLY = "The operator can take the files with `cotal-codex apply`."


async def commit(
    work: Work, branches: Branches, now: Snapshot, *, name: str | None, message: str, by: str
) -> str:
    """Add the model's commits, and then what it has left uncommitted, to the scope's branch."""
    copy, store, record = work.copy, work.copy.store, work.copy.record
    footing, repository = copy.footing, copy.project.repository
    if repository is None:
        raise SetupError("The project is not in a git repository, so it has no branches", _OR_APPLY)
    captured = await copy.capture()
    await work.refuse_markers(captured)
    own = await work.own(captured)
    if own.conflicts:
        raise SetupError(
            f"The work in {names.listed(own.conflicts)} builds on changes that the operator has "
            "not committed, so it cannot go on a branch without them",
            f"Once they are committed, send /sync and /commit. {_OR_APPLY}",
        )
    message = message.replace("\0", "").strip()
    made, large = await work.commits(), list[str]()
    last = Commit(own.tree, message)
    tip = await _chain(work, repository, [*made, last], [*record.credits, by], large)
    if tip == footing.fork:
        return NOTHING_TO_COMMIT
    hints = (message, *(each.message for each in made), *record.people, "work")
    hint = next(filter(None, map(names.as_branch, hints)))
    async with copy.project.branching:
        now = branches.refreshed(now, await repository.refs(PREFIX))
        branch = await branches.choose(now, name, hint, tip)
        if (was := now.branches.get(branch)) == tip:
            return f"Nothing new to commit. The work is on the branch {short(branch)}."
        await _publish(work, branches, repository, branch, tip, was)
    record.branch, record.tip, record.credits = branch, tip, []
    files, quiet = await work.whole(captured), tuple(sorted({*footing.quiet, *large}))
    after = footing.model_copy(update={"base": tip, "start": files, "quiet": quiet})
    await copy.move(after, head=tip, files=captured, to=files)
    since = footing.fork if tip == footing.base else footing.base
    summary = (await store.git("diff-tree", "--shortstat", since, tip)).strip() or "no change"
    return f"Committed {tip[:7]} to the branch {short(branch)}: {summary}."


async def _chain(
    work: Work, repository: Repository, commits: list[Commit], people: list[str], large: list[str]
) -> str:
    """Those of the commits that change something, in our name. Returns the last."""
    store, tip = work.copy.store, work.copy.footing.base
    credit = "\n".join(f"Requested-by: {each}" for each in dict.fromkeys(people))
    for each in commits:
        tree = await _as_git_keeps_it(work, repository, each.tree, large)
        if tree != await store.tree_of(tip):
            text = f"{each.message[:MAX_MESSAGE_CHARS] or 'Work by Codex'}\n\n{credit}"
            tip = await store.commit(Commit(tree, text, date=each.date), tip)
    return tip


async def _publish(
    work: Work, branches: Branches, repository: Repository, branch: str, tip: str, was: str | None
) -> None:
    copy, before = work.copy, work.copy.record.branch
    if was is None:
        branches.claim(branch)
        copy.record.branch = branch  # First, so that a crash cannot leave a branch that we disown.
        copy.save()
    try:
        await repository.put(copy.store, branch, tip, was=was)
    except SetupError:
        copy.record.branch = before
        copy.save()
        raise


async def _as_git_keeps_it(work: Work, repository: Repository, tree: str, large: list[str]) -> str:
    """With pointers for large files, whose paths are added to `large`, and submodules by name."""
    store, footing = work.copy.store, work.copy.footing
    changes = await store.changes(await work.shown(footing.base), tree)
    filters = await repository.filters(changes)
    for path, entry in changes.items():
        if filters.get(path) == "lfs":
            large.append(path)
            if entry and entry.startswith("100"):
                mode, blob = entry.split()
                changes[path] = f"{mode} {await repository.put_large_file(store, blob)}"
        elif beneath(path, footing.quiet) or "crypt" in filters.get(path, ""):
            cause = f"{names.listed([path])} is in a submodule or behind a git filter"
            raise SetupError(f"{cause}, where the peer cannot commit", _OR_APPLY)
    return await store.write(changes, await store.tree_of(footing.base))


async def apply(work: Work, protected: Sequence[Path]) -> list[str]:
    """Merge the work into the operator's files. Returns those that changed, all or none."""
    copy, store, project = work.copy, work.copy.store, work.copy.project
    files = await work.whole(await copy.capture())
    await work.refuse_markers(files)
    origin, applied = copy.footing.origin, copy.record.applied
    paths = {*await store.changes(origin, files), *await store.changes(applied or files, files)}
    _refuse_places(project, sorted(paths), protected)
    with tempfile.TemporaryDirectory(dir=store.drafts) as folder:
        index = Path(folder, "index")
        await store.git.using(GIT_INDEX_FILE=index)("read-tree", origin)
        theirs = await project.files_now(paths, store, index)
    now = await store.write(dict.fromkeys(paths) | theirs, origin)

    merged = await store.merge(await _ancestor(work, now), files, now)
    if merged.conflicts:
        clashes = names.listed(merged.conflicts)
        raise SetupError(
            f"Nothing was applied: your folder has other changes to {clashes}",
            "Send /sync in that conversation, and then apply again.",
        )
    if changes := await store.changes(now, merged.tree):
        _refuse_places(project, changes, protected)
        _refuse_obstacles(project, changes)
        await _patch(work, now, merged.tree)
    await copy.remember_applied(files)
    return sorted(changes)


async def _ancestor(work: Work, now: str) -> str:
    """What the work and the operator's files, which are `now`, have both gone on from."""
    store, origin, applied = work.copy.store, work.copy.footing.origin, work.copy.record.applied
    if applied is None:
        return origin
    lacking = await store.lacking(now, origin, applied)
    reworked = (await store.merge(origin, now, applied)).conflicts
    # Unless they have thrown some of it away, a change to the same lines is their touch on it.
    return await store.graft(applied, lacking, origin) if lacking - {*reworked} else applied


def _refuse_obstacles(project: Project, changes: Entries) -> None:
    """`git apply` would meet these only when it had written other files."""
    gone = {project.top / path for path, entry in changes.items() if not entry}
    for place in (project.top / path for path, entry in changes.items() if entry):
        above = next(each for each in place.parents if os.path.lexists(each))
        obstacles = [] if above.is_dir() else [above]
        if place.is_dir() and real(place) == place:
            inside = place.rglob("*")
            obstacles += [p for p in inside if not any(within(each, [p]) for each in gone)]
        elif os.path.lexists(place) and not (place.is_symlink() or place.is_file()):
            obstacles.append(place)
        if left := [project.relative(each) for each in obstacles if each not in gone]:
            cause = f"Nothing was applied: {names.listed(left, 3)} is in the way"
            raise SetupError(cause, "Move it, or use /commit.")


def _refuse_places(project: Project, paths: Iterable[str], protected: Sequence[Path]) -> None:
    paths = {*paths}
    for path in sorted(paths):
        place = project.top / path
        folder = next(each for each in place.parents if os.path.lexists(each))
        if {".git", ".cotal"} & {*path.lower().split("/")} or beneath(path, project.withheld):
            why = "belongs to git or to the peer"
        elif real(place.parent) != place.parent and not beneath(path.rpartition("/")[0], paths):
            why = "is behind a link in your folder"
        elif within(place, map(real, protected)):
            why = "is named by --protect, or is run or loaded by the peer"
        elif folder.is_dir() and not os.access(folder, os.W_OK | os.X_OK):
            why = "is in a folder that you cannot write to"
        else:
            continue
        raise SetupError(
            f"Nothing was applied: {names.listed([path])} {why}", "Use /commit instead."
        )


async def _patch(work: Work, old: str, new: str) -> None:
    """`git apply` checks every file before it writes one, and never writes through a link."""
    store = work.copy.store
    git = await work.copy.project.on_its_files(store)
    with tempfile.TemporaryFile(dir=store.drafts) as patch:
        await store.git("diff-tree", "-p", "--binary", "--no-renames", old, new, stdout=patch)
        patch.seek(0)
        try:
            with anyio.CancelScope(shield=True):
                await git("apply", "--whitespace=nowarn", stdin=patch)
        except GitFailed as error:
            remedy = "Move what is in the way, or use /commit."
            raise SetupError(f"Nothing was applied: {error.cause}", remedy) from error
