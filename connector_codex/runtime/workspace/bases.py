"""Which commit a task builds on, and which of the operator's refs a sender may see.

The *open* refs are the default branch, here and on `origin`, the branch that a new task would
start on, and those that `--allow-ref` names. Senders may read and name anything in their history.
Nothing else of the operator's repository reaches a copy, or can be told apart from a typing error.

With `--remote`, the refs are the remote's, and a sender may name any of them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from connector_codex.errors import SetupError
from connector_codex.runtime.git import EMAIL, terminated
from connector_codex.runtime.workspace.mirror import pull_ref
from connector_codex.runtime.workspace.objects import PEER_EMAIL, CommitId
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.runtime.workspace.repository import PREFIX, short
from connector_codex.runtime.workspace.task import Base

_A_TASKS_BRANCH = re.compile(r"refs/(heads|remotes/[^/]+)/codex/")
_A_REVISION = re.compile(r"(?P<name>[\w+@][\w./+@-]{0,200})(?P<steps>([~^]\d{0,6}){0,10})")
"""A name and steps back from it. Git's other spellings search reflogs or messages, on any ref."""


class NoSuchBase(SetupError):
    """The remote lacks what was asked for, as far as the last fetch shows."""


@dataclass
class Bases:
    project: Project
    fixed: str | None
    """`--base`."""
    allowed: Sequence[str]
    """The patterns of `--allow-ref`."""
    follows_folder: bool
    """Whether every task builds on whatever the operator has checked out, as in `shared` mode."""

    _within: tuple[object, dict[str, str]] | None = None

    async def default(self, now: Snapshot) -> Base:
        """The base of a new task: `--base`, or else what is checked out, unless it is a task's."""
        repository, mirror = self.project.upstream, self.project.mirror
        if repository is None:
            return Base(commit=now.head)
        if self.fixed:
            name = self.plain_name(self.fixed, now)
            if (ref := await repository.full_name(name)) in now.refs:
                return await self._at(ref, now)
            if commit := await repository.resolve(name):
                await self.project.history.copy_in(commit)
                return Base(commit=commit, name=self.fixed)
            raise SetupError(
                f"The project has no {self.fixed}, which --base names",
                "Ask the operator to mend that.",
            )
        if now.remote_default:
            return await self._at(now.remote_default, now)
        if mirror:
            raise NoSuchBase(
                f"The peer has found no default branch on the remote {mirror.name}",
                "Ask the operator to push one, or to run `cotal-codex doctor`.",
            )
        if now.on and (self.follows_folder or not now.on.startswith(PREFIX)):
            return Base(commit=now.head, ref=now.on, name=short(now.on))
        rebased = repository.branch_being_rebased()
        if self.follows_folder or not (now.on or rebased or await self._is_trying_a_task(now)):
            return Base(commit=now.head)
        earlier = [await repository.full_name(f"@{{-{n}}}") for n in range(1, 6)]
        for ref in filter(None, [rebased, *earlier, *await self._default_branches(now)]):
            if ref in now.refs and not _A_TASKS_BRANCH.match(ref):
                return await self._at(ref, now)
        raise SetupError(
            "The operator has a conversation's branch checked out, and no other to start from",
            "Ask them to switch back, or to name one with --base.",
        )

    async def latest(self, base: Base, now: Snapshot) -> Base | None:
        """Where a task's base is now. None if it is gone or closed, or was left with no name."""
        repository, store = self.project.upstream, self.project.store
        if self.follows_folder or repository is None:
            return await self.default(now)
        followed = await self.open_refs(now, None) if base.needs_allow_ref else now.refs
        if base.ref and base.ref in followed:
            return base.but(commit=(await self._at(base.ref, now)).commit)
        if base.name and not base.ref:
            return base if await self.is_the_projects(base.commit, now) else None
        default = await self.default(now)
        (commit,) = await store.log(base.commit, since=[], most=1)
        predates_history = commit.email == PEER_EMAIL
        if predates_history or await store.contains(default.commit, base.commit):
            return default
        return base if not base.ref and await self.is_the_projects(base.commit, now) else None

    async def named(self, word: str, now: Snapshot, current: Base | None) -> Base:
        """The base that a sender's `--from` names. `current` is that of their task."""
        repository, mirror = self.project.upstream, self.project.mirror
        if repository is None:
            raise SetupError("The project is not in a git repository", "Leave out --from.")
        if (pull := pull_ref(word)) and pull in now.refs:
            return (await self._at(pull, now)).but(name=word, is_chosen=True)
        tips = now.refs if mirror else await self.open_refs(now, current)
        word = self.plain_name(word, now)
        visible = {*tips.values(), (await self.default(now)).commit}
        if current and not current.ref and await self.is_the_projects(current.commit, now):
            visible.add(current.commit)
        if spelled := _A_REVISION.fullmatch(word):
            ref = await repository.full_name(spelled["name"])
            if ref in tips and not spelled["steps"]:
                always = tips if mirror else await replace(self, allowed=()).open_refs(now, current)
                needs_flag = ref not in always
                return (await self._at(ref, now)).but(is_chosen=True, needs_allow_ref=needs_flag)
            start, commit = [await repository.resolve(each) for each in (spelled["name"], word)]
            if start and commit and await repository.is_reachable(start, visible):
                await self.project.history.copy_in(commit)
                # It does not follow its ref, which may go on to commits that are not open.
                return Base(commit=commit, name=word, is_chosen=True)
        if mirror:
            raise NoSuchBase(
                f"The remote {mirror.name} has no such branch, tag, commit or pull request",
                "Check the name, and that it has been pushed.",
            )
        raise SetupError(
            "That is not a branch, tag or commit that you may start from",
            "Name the default branch, something in its history, or a codex/ branch of your own. "
            "The operator can open others with --allow-ref.",
        )

    def plain_name(self, word: str, now: Snapshot) -> str:
        """The remote's own name for a branch that someone has spelled as `origin/main`."""
        if not self.project.mirror or f"refs/heads/{word}" in now.refs:
            return word
        return word.removeprefix("refs/remotes/").removeprefix(f"{self.project.mirror.name}/")

    async def open_refs(self, now: Snapshot, base: Base | None) -> dict[str, CommitId]:
        """The open refs, which a copy is given, for a task on this base."""
        refs = [
            *await self._default_branches(now),
            (await self.default(now)).ref,
            base.ref if base and not base.needs_allow_ref else None,
        ]
        for pattern in self.allowed:
            refs += (
                r for r in now.refs if fnmatchcase(short(r), pattern) or fnmatchcase(r, pattern)
            )
        return {ref: now.refs[ref] for ref in refs if ref and ref in now.refs}

    async def refs_within(self, commits: Sequence[CommitId], now: Snapshot) -> dict[str, str]:
        """The tags and branches that point into this history, apart from other tasks' branches."""
        repository = self.project.upstream
        if repository is None:
            return {}
        question, refs = self._within or (None, {})
        if question != ({*commits}, now.refs):  # The answer takes a walk of all the history.
            theirs = [each for each in {*commits} if await repository.resolve(each)]
            refs = await repository.refs_within(theirs) if theirs else {}
            self._within = ({*commits}, now.refs), refs
        return {ref: target for ref, target in refs.items() if not _A_TASKS_BRANCH.match(ref)}

    async def is_the_projects(self, commit: CommitId, now: Snapshot) -> bool:
        """Whether the commit is still in the project's history, rather than only a task's."""
        repository = self.project.upstream
        tips = {tip for ref, tip in now.refs.items() if not _A_TASKS_BRANCH.match(ref)}
        if not (now.on or self.project.mirror):
            tips.add(now.head)
        return repository is not None and await repository.is_reachable(commit, tips)

    async def _at(self, ref: str, now: Snapshot) -> Base:
        await self.project.history.copy_in(now.refs[ref])
        followed = None if ref.startswith("refs/tags/") else ref
        return Base(commit=now.refs[ref], ref=followed, name=short(ref))

    async def _default_branches(self, now: Snapshot) -> list[str]:
        if self.project.mirror:
            return [now.remote_default] if now.remote_default else []
        repository, origins = self.project.repository, "refs/remotes/origin/"
        known = [now.settings.get("init.defaultbranch", "main"), "main", "master"]
        if repository and f"{origins}HEAD" in now.refs:
            known.insert(0, (await repository.full_name(f"{origins}HEAD")).removeprefix(origins))
        for name in known:
            if refs := [ref for ref in (f"refs/heads/{name}", origins + name) if ref in now.refs]:
                return refs
        return []

    async def _is_trying_a_task(self, now: Snapshot) -> bool:
        """Whether a detached HEAD has commits of Codex's that no branch of the team's has."""
        assert self.project.repository
        teams = (f"^{tip}" for ref, tip in now.refs.items() if not _A_TASKS_BRANCH.match(ref))
        question = ("rev-list", "-1", "-F", f"--author={EMAIL}", "--stdin")
        stdin = terminated([now.head, *teams], "\n")
        return bool(await self.project.repository.git(*question, stdin=stdin))
