"""The first way home: a `codex/` branch in the operator's repository."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import anyio
from pydantic import ValidationError

from connector_codex.errors import SetupError
from connector_codex.runtime.git import EMAIL
from connector_codex.runtime.workspace import filters, names
from connector_codex.runtime.workspace.bases import Bases
from connector_codex.runtime.workspace.names import beneath
from connector_codex.runtime.workspace.objects import Commit, CommitId, Entries, TreeId
from connector_codex.runtime.workspace.project import Project, Snapshot, with_uncommitted
from connector_codex.runtime.workspace.repository import PREFIX, Repository, short
from connector_codex.runtime.workspace.task import Base, Revision, Task
from connector_codex.runtime.workspace.work import TaskChanges
from connector_codex.state import write_whole
from connector_codex.system.paths import read_plain_file, real

MAX_MESSAGE_CHARS = 10_000
DEFAULT_MESSAGE = "Work by Codex"
OR_APPLY = "The operator can take the files with `cotal-codex apply`."

_CREDIT = "Requested-by"
_A_CREDIT = re.compile(r"\W*requested\W?by\s*:", re.IGNORECASE)
_CREDITED = re.compile(rf"^{_CREDIT}: (.+)$", re.MULTILINE)
_A_TRAILER = re.compile(r"[\w-]+: .+(\n[ \t].+)*(\n|$)")
_SAFE_NAME = re.compile(r"\w[\w./+-]{0,99}")
"""No character of it means anything to a shell."""


@dataclass(frozen=True)
class Person:
    name: str
    principal: str

    def __str__(self) -> str:
        return f"{self.name} ({self.principal})"


class BranchMoved(SetupError):
    def __init__(self, ref: str) -> None:
        super().__init__(f"{short(ref)} has just been changed", "Send /commit again.")


class Branches:
    """Which of the repository's `codex/` branches is whose. A note in the store says so."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._store = project.store
        self.naming = anyio.Lock()
        """Held from choosing a branch's name to making it, or two scopes could choose the same."""

    def owners(self, ref: str) -> list[str]:
        return read_plain_file(self._note(ref)).split()

    def claim(self, ref: str, scopes: Iterable[str], base: Base) -> None:
        write_whole(self._note(ref), "\n".join(dict.fromkeys(scopes)), durably=True)
        write_whole(self._note(ref).with_suffix(".base"), base.model_dump_json(), durably=True)

    def base_of(self, ref: str) -> Base | None:
        try:
            return Base.model_validate_json(read_plain_file(self._note(ref).with_suffix(".base")))
        except ValidationError:
            return None

    def link(self, ref: str, printed: str | None) -> str | None:
        """The address that the remote has just `printed` for the branch, or else the last one."""
        note = self._note(ref).with_suffix(".link")
        if printed:
            write_whole(note, printed)
        return read_plain_file(note) or None

    async def tip(self, task: Task, scope: str, now: Snapshot) -> CommitId | None:
        """Where the task's branch is. None if it is gone, merged, or now someone else's."""
        store, branch = self._store, task.branch
        if not (branch and (tip := now.refs.get(branch.ref)) and scope in self.owners(branch.ref)):
            return None
        if branch.merged:
            return None
        if tip in (branch.tip, task.committed):
            return tip
        await self._project.history.copy_in(tip)
        if await store.contains(tip, branch.tip or task.committed):
            return tip
        # A reviewer may have amended or rebased it, which keeps the author and the date.
        others = [each for each in (now.refs.get(task.base.ref or ""), branch.fork) if each]
        await self._project.history.copy_in(*others[:-1])
        if not branch.tip:
            return None
        ours = {(each.email, each.date) for each in await store.log(branch.tip, since=others)}
        commits = await store.log(tip, since=others)
        return tip if any((each.email, each.date) in ours for each in commits) else None

    async def is_own(self, ref: str, scope: str, person: Person, now: Snapshot) -> bool:
        """Whether the scope made the branch, or one of its commits credits the person.

        On a remote, anyone may go on with any task's branch.
        """
        if self._project.mirror:
            return ref.startswith(PREFIX) and ref in now.refs
        if not (ref in now.refs and self.owners(ref)):
            return False
        if scope in self.owners(ref):
            return True
        await self._project.history.copy_in(now.refs[ref])
        base = self.base_of(ref)
        known = await self._store.present([base.commit if base else now.head])
        commits = await self._store.log(now.refs[ref], since=[*map(CommitId, known)], most=500)
        credit = re.compile(rf"^{_CREDIT}: .* \({re.escape(person.principal)}\)$", re.MULTILINE)
        return any(each.email == EMAIL and credit.search(each.message) for each in commits)

    async def choose(
        self, current: str | None, name: str | None, hints: Iterable[str], scope: str, tip: CommitId
    ) -> tuple[str, CommitId | None]:
        """The branch that `tip` is to go on, and its commit now. `current` is the task's own."""
        repository, mirror = self._project.repository, self._project.mirror
        assert repository
        local = await repository.refs()
        upstream = await mirror.refs() if mirror else local
        refs = local | upstream
        if PREFIX.rstrip("/") in refs:
            cause = "The project has a branch named codex, so git cannot make any named codex/…"
            raise SetupError(cause, "Ask the operator to rename it.")
        if name is None:
            hint = next(filter(None, map(_as_name, hints)), "work")
            numbered = (f"{PREFIX}{hint}-{n}" if n > 1 else PREFIX + hint for n in count(1))
            ref = current or next(each for each in numbered if not _rival(refs, each))
        else:
            ref = PREFIX + name.removeprefix("codex/")
            if not (
                _SAFE_NAME.fullmatch(name)
                and await repository.git.succeeds("check-ref-format", ref)
            ):
                remedy = "Use letters, digits and . / _ -, as in /commit --branch fix-login."
                raise SetupError("That is not a branch's name", remedy)
            if ref != current and (rival := _rival(refs, ref)):
                await self._project.history.copy_in(refs[rival])
                is_earlier = rival == ref and scope in self.owners(ref)
                if not (is_earlier and await self._store.contains(tip, refs[ref])):
                    cause = f"There is a branch {short(rival)} already, with other work"
                    raise SetupError(cause, "Choose another name.")
        if not mirror and refs.get(ref) != tip and await repository.is_in_use(ref):
            raise SetupError(
                f"{short(ref)} is checked out in the operator's folder, so it cannot move",
                "Ask them to switch away from it, or send /commit --branch ANOTHER-NAME.",
            )
        return ref, upstream.get(ref)

    def _note(self, ref: str) -> Path:
        return owners_note(self._store.path, ref)


def owners_note(store: Path, ref: str) -> Path:
    """The file in a store that lists the scopes whose branch this is."""
    return store / "owners" / hashlib.sha256(ascii(ref).encode()).hexdigest()


@dataclass(frozen=True)
class Committer:
    """Writes a task's work as commits that hold none of the operator's uncommitted work."""

    project: Project
    repository: Repository
    bases: Bases
    now: Snapshot
    task: Task

    async def commit(
        self, work: TaskChanges, message: str, people: Sequence[str]
    ) -> tuple[CommitId, Revision]:
        """Add the model's commits to `committed`, and then what it has left uncommitted.

        Returns the new `committed` and `start`. Nothing but the store and LFS objects is written.
        """
        store, task = self.project.store, self.task
        stored = await self._as_git_stores(
            await store.changes(task.start.files, work.files), work.files
        )
        last = Commit(await self._without_uncommitted(stored), message)
        commits = []
        for each in work.commits:
            try:
                changes = await store.changes(task.start.commit, each.tree)
                tree = await self._without_uncommitted(
                    await self._as_git_stores(changes, each.tree)
                )
            except SetupError:  # Whatever of it has lasted goes into the next commit.
                continue
            merged = [p for p in each.parents if await self.bases.is_the_projects(p, self.now)]
            commits.append(Commit(tree, each.message, date=each.date, parents=tuple(merged)))
        tip = task.committed
        if last.tree != await store.tree_of(tip) or any(each.parents for each in commits):
            for each in (*commits, last):
                if each.parents or each.tree != await store.tree_of(tip):
                    text = with_credits(each.message, people)
                    tip = await store.commit(replace(each, message=text), tip, *each.parents)
        return tip, Revision(commit=await with_uncommitted(store, tip, stored), files=work.files)

    async def _without_uncommitted(self, stored: TreeId) -> TreeId:
        store, task = self.project.store, self.task
        own = await store.merge(task.given.commit, stored, task.base.commit)
        if own.conflicts:
            raise _builds_on_uncommitted(own.conflicts)
        await self._refuse_ignored(await store.changes(task.committed, own.tree), own.tree)
        return own.tree

    async def _as_git_stores(self, changes: Entries, tree: TreeId) -> TreeId:
        """The commit of `start` with the changes, and with a pointer for each LFS file."""
        store, start = self.project.store, self.task.start
        substituted = await store.changes(start.commit, start.files)
        as_stored = await store.changes(start.files, start.commit)
        has_new_rules = any(p.endswith(".gitattributes") for p in (*changes, *substituted))
        now, *earlier = [
            await filters.attribute("filter", changes, self.repository, store, source)
            for source in ((tree, start.commit, None) if has_new_rules else (tree, None))
        ]
        stored = dict(changes)
        for path, entry in changes.items():
            used = {found[path] for found in (now, *earlier) if path in found}
            if self.project.selection.is_withheld(path):
                raise SetupError(
                    f"{names.listed([path])} belongs to the peer", "Have Codex delete it."
                )
            if entry and (others := sorted(used - {filters.LFS})):
                raise SetupError(
                    f"{names.listed([path])} goes through the git filter {names.listed(others)}, "
                    "which the peer does not run",
                    f"{OR_APPLY} Their own git then runs it.",
                )
            if beneath(names.parent(path), substituted) or (path in substituted and not used):
                cause = f"{names.listed([path])} is in a submodule, or outside a sparse checkout"
                raise SetupError(f"{cause}, where the peer cannot commit", OR_APPLY)
            if entry and now.get(path) == filters.LFS:
                given = substituted.get(path)
                if given and await self._pointer(given) != as_stored[path]:
                    raise _builds_on_uncommitted([path])
                stored[path] = await self._pointer(entry)
        is_as_stored = stored == changes and not substituted
        return tree if is_as_stored else await store.write(stored, start.commit)

    async def _pointer(self, entry: str) -> str:
        return await filters.to_lfs_pointer(entry, self.repository, self.project.store)

    async def _refuse_ignored(self, changes: Entries, tree: TreeId) -> None:
        """Git overwrites an ignored file without a word when a branch brings one of that name."""
        top, store = self.project.top, self.project.store
        written = [path for path, entry in changes.items() if entry]
        files_above = (
            p
            for p in names.folders_of(written)
            if not real(top / p).is_dir() or (top / p).is_symlink()
        )
        suspects = sorted(p for p in (*written, *files_above) if os.path.lexists(top / p))
        ignored: list[str] = []
        for at in range(0, len(suspects), 500):
            listing = (
                "--others",
                "--ignored",
                "--exclude-standard",
                "--",
                *suspects[at : at + 500],
            )
            ignored += await self.repository.git.fields("ls-files", *listing)
        if not ignored:
            return
        async with store.temp_dir() as folder:
            git = self.project.git_on_folder(self.now.settings, folder / "index")
            theirs = await self.project.read_files(changes.keys() & {*ignored}, git)
        if lost := [path for path in ignored if theirs.get(path, "") != changes.get(path)]:
            raise SetupError(
                f"The branch would replace the operator's ignored {names.listed(lost, 3)}",
                "Have Codex delete its own, or give it another name.",
            )


def credited_in(commits: Iterable[Commit]) -> list[str]:
    """Who asked for these commits. Only Codex's own say so reliably."""
    messages = (each.message for each in commits if each.email == EMAIL)
    return [*dict.fromkeys(person for text in messages for person in _CREDITED.findall(text))]


def with_credits(message: str, people: Collection[str]) -> str:
    """The message as plain text, ending in one block of trailers with only our own credits."""
    lines = (_printable(line).rstrip() for line in message[:MAX_MESSAGE_CHARS].splitlines())
    kept = (line for line in lines if not _A_CREDIT.match(unicodedata.normalize("NFKC", line)))
    # Git looks for no trailers after such a line, which it takes for the start of a patch.
    text = re.sub(r"(?m)^---(?=\s|$)", " ---", "\n".join(kept).strip()) or DEFAULT_MESSAGE
    _, has_body, last = text.rpartition("\n\n")
    ends_in_trailers = has_body and not _A_TRAILER.sub("", last)
    credits = "\n".join(f"{_CREDIT}: {_printable(each)}" for each in dict.fromkeys(people))
    return f"{text}\n{credits}" if ends_in_trailers else f"{text}\n\n{credits}"


def _printable(text: str) -> str:
    """Drop control codes, and the characters that hide or reorder text. Emoji keep their joiner."""
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(c for c in text if c in "\t\u200d" or unicodedata.category(c) not in hidden)


def _as_name(text: str) -> str:
    """A few words of the text's first line, fit for a branch's name."""
    return "-".join(re.findall(r"[^\W_]+", text.lower().partition("\n")[0])[:6])[:48].strip("-")


def _rival(refs: Mapping[str, CommitId], ref: str) -> str | None:
    """A ref that has the name, as a disk that ignores case would see it, or is in its way."""
    ours = f"{ref.lower()}/"
    theirs = ((f"{each.lower()}/", each) for each in refs)
    return next(
        (each for key, each in theirs if key.startswith(ours) or ours.startswith(key)), None
    )


def _builds_on_uncommitted(paths: Sequence[str]) -> SetupError:
    return SetupError(
        f"The work in {names.listed(paths)} builds on changes that the operator has not committed, "
        "so it cannot go on a branch without them",
        f"Once they are committed, send /sync and /commit. {OR_APPLY}",
    )
