"""A copy's own `.git`, read and written by a git that obeys the sender's settings.

So that git's sandbox holds nothing but the copy, and whatever comes out of it is checked.
"""

import mmap
import os
import re
import shutil
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import anyio
import structlog

from connector_codex.runtime.git import Git, GitFailed, terminated
from connector_codex.runtime.sandbox.plan import Mount
from connector_codex.runtime.workspace.checkout.folder import (
    MAX_WORK,
    PATIENCE,
    CopyFolder,
    Unreadable,
)
from connector_codex.runtime.workspace.names import beneath
from connector_codex.runtime.workspace.objects import MAX_GARBAGE, CommitId
from connector_codex.runtime.workspace.project import Project, Snapshot
from connector_codex.runtime.workspace.repository import operators_git
from connector_codex.runtime.workspace.task import PendingCheckout, Task
from connector_codex.settings import spell_size
from connector_codex.state import write_whole
from connector_codex.system import disk

log = structlog.get_logger()

_UNFINISHED = {
    "rebase-merge": "a rebase",
    "rebase-apply": "a rebase",
    "MERGE_HEAD": "a merge",
    "CHERRY_PICK_HEAD": "a cherry-pick",
    "REVERT_HEAD": "a revert",
    "unmerged": "a conflict",
    "sparse": "a sparse checkout",
}

_KNOWN = r"""
known=$(git rev-list --no-walk=unsorted --ignore-missing --missing=allow-any "$@" -- 2>/dev/null) ||
    known=
"""
"""Finds those of the commits in its arguments that the copy has."""

_READ_HISTORY = rf"""{_KNOWN}
[ -s .git/index ] || git read-tree HEAD 2>/dev/null || true
head=$(git rev-parse -q --verify 'HEAD^{{commit}}' 2>/dev/null) || head=
[ -n "$known" ] || {{ [ $# = 0 ] && [ -n "$head" ]; }} || exit 0
tips=$(
    git for-each-ref --format='%(objectname) %(refname)' refs/heads refs/stash
    for folder in .git/worktrees/*; do
        [ -d "$folder" ] && commit=$(git rev-parse -q --verify "${{folder#.git/}}/HEAD") &&
            echo "$commit ${{folder#.git/}}"
    done 2>/dev/null
    git reflog --format=%gs 2>/dev/null |
        sed -n 's/^checkout: moving from \([0-9a-f]\{{40,\}}\) to .*/\1 \1/p'
)
unfinished=$(
    cd .git && ls -d {" ".join(_UNFINISHED)} 2>/dev/null; cd ..
    [ -z "$(git ls-files --unmerged)" ] || echo unmerged
    [ "$(git config --type=bool core.sparseCheckout)" != true ] || echo sparse
) || true
printf '=%s\0' "$head" "$(git symbolic-ref -q HEAD)" "$unfinished" "$tips"
for start in $known; do
    git diff-index -z --cached --name-status --no-renames --diff-filter=AD $start -- || true
    break
done
printf '\0'
{{
    [ -z "$known" ] || printf '^%s\n' $known
    printf '%s\n' $head "$tips" | cut -d' ' -f1 | grep . |
        git rev-list --no-walk --ignore-missing --missing=allow-any --stdin
}} | git pack-objects -q --revs --stdout --missing=allow-any
"""
"""Prints NUL-terminated fields, an empty one, and then a pack of the commits that are new."""

_WRITE_HISTORY = r"""
input=$1 format=$2 on=$3 head=$4
if [ -e "$input/anew" ]; then
    if [ -d .git ] && [ ! -L .git ]; then find .git -mindepth 1 -delete; else rm -f .git; fi
    git init -q --template= --object-format="$format"
    git config extensions.partialClone withheld
    git config gc.autoDetach false
fi
rm -f .git/*.lock; find .git/refs -name '*.lock' -delete
[ ! -e "$input/git/packed-refs" ] || { rm -rf .git/refs .git/logs; mkdir -p .git/refs/heads; }
(cd "$input/git" && find . -type f) | while read -r file; do rm -f ".git/$file"; done
cp -R "$input/git/." .git
[ ! -e "$input/anew" ] || du -sk .git | cut -f1 >.git/first-size
[ ! -s "$input/refs" ] || git update-ref --no-deref --stdin <"$input/refs" || true
git update-ref -m cotal-codex "$on" "$head"
git symbolic-ref HEAD "$on"
git read-tree --reset -i "$head" || { rm -f .git/index; git read-tree "$head"; }
git ls-files -z -t | tr '\n\0' '\0\n' | sed -n 's/^S //p' | tr '\n\0' '\0\n' |
    git update-index -z --no-skip-worktree --stdin
[ ! -s "$input/substituted" ] || git update-index -z --skip-worktree --stdin <"$input/substituted"
[ ! -s "$input/untracked" ] || git update-index -z --force-remove --stdin <"$input/untracked"
[ ! -s "$input/added" ] ||
    GIT_LITERAL_PATHSPECS=0 git check-ignore --no-index -z --stdin <"$input/added" |
    git update-index -z --add --remove --replace --stdin || true
[ ! -e "$input/anew" ] || git update-index -q --refresh || true
for submodule in "$input"/submodules/*; do
    [ -d "$submodule" ] || continue
    (
        cd "./$(cat "$submodule/path")" || exit 0
        export GIT_DIR=.git
        git init -q --template= --object-format="$format"
        git index-pack --stdin <"$submodule/pack" >/dev/null
        cp "$submodule/commit" .git/HEAD
        cat "$submodule/commit" >>.git/shallow
        git read-tree --reset -i HEAD
    ) || true
done
"""


@dataclass(frozen=True)
class GitState:
    """What the copy's own git says. The commits that it names are in the store."""

    head: CommitId | None = None
    on: str | None = None
    """The branch that is checked out."""
    tips: Mapping[str, CommitId] = field(default_factory=dict)
    """Its branches, stash and other worktrees, and the commits left behind on a detached HEAD."""
    unfinished: str = ""
    """What git is in the middle of, such as "a rebase"."""
    staged: Mapping[str, bool] = field(default_factory=dict)
    """The paths that the model has begun (True) or ceased (False) to track."""


class CopyHistory:
    def __init__(self, copy: CopyFolder, project: Project) -> None:
        self._copy = copy
        self._project = project
        self._store = project.store

    async def read(self, known: Sequence[CommitId]) -> GitState | None:
        """Bring the model's commits into the store. `known` has `start`, then other given commits.

        Returns None if the copy has none of those, because its `.git` was deleted or replaced.
        """
        store = self._store
        try:
            with store.temp_file() as output, anyio.fail_after(PATIENCE):
                git = self._git(max_file=MAX_WORK if known else None)
                await git.script("history", _READ_HISTORY, *known, stdout=output)
                if not (size := os.fstat(output.fileno()).st_size):
                    return None
                with mmap.mmap(output.fileno(), 0) as text:
                    header = os.fsdecode(text[: (end := text.find(b"\0\0"))])
                history = _parse_state(header.split("\0"))
                if size - end > 64:  # An empty pack is shorter.
                    async with store.temp_dir() as folder:
                        output.seek(end + 2)
                        checks = ["--fsck-objects"] if known else []  # Old history is often untidy.
                        await store.git(
                            "index-pack", "--stdin", *checks, folder / "a.pack", stdin=output
                        )
                        output.seek(end + 2)
                        await store.git("unpack-objects", "-q", stdin=output)
                    store.expect_garbage()
                return history
        except (GitFailed, TimeoutError, ValueError) as error:
            log.warning("copy.history_unreadable", scope=self._copy.scope, cause=str(error))
            raise Unreadable(
                "The git repository in this conversation's copy is damaged, or its new commits "
                f"come to more than {spell_size(MAX_WORK)}",
                "Have Codex mend it, or delete its .git folder. The files stay either way.",
            ) from error

    async def write(
        self, task: Task, now: Snapshot, within: Mapping[str, str], *, anew: bool = False
    ) -> None:
        """Give the copy's git the commits, refs and index of the move. The files are left alone.

        `anew` drops all else that it had, and gives it our index of the files to start from.
        """
        store, move = self._store, task.pending
        assert move
        index = self._copy.notes / "index" if anew else None
        known = [] if anew else await self._commits_it_has(move)
        refs = {**within, **move.refs}
        refs.pop(task.on, None)
        async with store.temp_dir() as folder:
            (packs := folder / "git/objects/pack").mkdir(parents=True)
            repository = self._project.repository
            source = self._project.history.git if repository else None
            shared = self._copy.storage.history
            wanted = {move.head, task.start.commit, *refs.values()}
            await store.pack(wanted, [*known, *filter(None, [shared])], packs, source)
            if shared and not known:
                write_whole(folder / "git/objects/info/alternates", self._copy.storage.history_at)
            if known and now.is_partial:  # The copy may have got a commit without its files.
                await store.pack([await store.tree_of(move.head)], [move.before], packs)
            self._add_empty_files_for_withheld(folder / "git")
            for name, file in (("shallow", store.path / "shallow"), ("index", index)):
                if file and file.exists():
                    shutil.copy2(file, folder / "git" / name)
            write_whole(folder / "git/info/exclude", (self._copy.notes / "ignore").read_bytes())
            if move.is_fresh or not known:
                lines = (f"{target} {ref}" for ref, target in sorted(refs.items()))
                write_whole(folder / "git/packed-refs", terminated(lines, "\n"))
                refs = {}
            if not known:
                (folder / "anew").touch()
            updates = (f"update {ref} {target}" for ref, target in refs.items())
            write_whole(folder / "refs", terminated(updates, "\n"))
            await self._add_substitutions(task, move, now, folder)
            await self._add_tracking(task, move, folder)
            mount = self._copy.mount(folder, Path("/run/input"), "read")
            object_format = repository.object_format if repository else "sha1"
            arguments = (mount.target, object_format, task.on, move.head)
            git = self._git(mount).configured({"core.fsync": "reference,index"})
            await git.script("checkout", _WRITE_HISTORY, *arguments)
            written = [
                f".git/{file.relative_to(folder / 'git')}" for file in folder.glob("git/**/*")
            ]
            await disk.flush(self._copy.root, [*written, ".git/HEAD", ".git/config"])

    async def _commits_it_has(self, move: PendingCheckout) -> list[str]:
        """Some commits that the copy's git has. None means that it is to be made anew.

        That is also the case when a fresh start finds that it has grown much since it was made,
        as it does when the operator's uncommitted work includes a file that is always changing.
        """
        limit = f"$((2 * $(cat .git/first-size) + {MAX_GARBAGE // 1024}))"
        has_grown = f'[ -f .git/first-size ] && [ "$(du -sk .git | cut -f1)" -gt {limit} ]'
        script = f"{_KNOWN} {has_grown if move.is_fresh else 'false'} || echo $known"
        found = await self._git().script("rev-list", script, *move.known)
        return sorted({*found.split()}.intersection(move.known))

    async def _add_tracking(self, task: Task, move: PendingCheckout, folder: Path) -> None:
        """Only the index can say that an ignored file is work, or that one on the disk is not."""
        store, start = self._store, task.start
        if (move.head, move.after) == (start.commit, start.files):
            return
        substituted = await store.changes(start.commit, start.files)
        added, gone = [
            [path for path in await store.lost_files(*trees) if not beneath(path, substituted)]
            for trees in ((move.after, move.head), (move.head, move.after))
        ]
        untracked = (path for path in gone if os.path.lexists(self._copy.root / path))
        write_whole(folder / "untracked", terminated(untracked))
        # `check-ignore` cannot take paths literally, and a leading colon would mean something.
        write_whole(folder / "added", terminated(f"./{path}" for path in added))

    async def _add_substitutions(
        self, task: Task, move: PendingCheckout, now: Snapshot, folder: Path
    ) -> None:
        """Keep the copy's `git status` quiet about the files that differ from their commit.

        Each submodule gets a repository with its one commit, as after a shallow update.
        """
        store, start = self._store, task.start
        stored = {p: e for p, e in (await store.changes(start.files, start.commit)).items() if e}
        is_as_stored = await store.changes(start.commit, move.head) if stored else {}
        quiet = (p for p in stored if p not in now.submodules and p not in is_as_stored)
        write_whole(folder / "substituted", terminated(quiet))
        for number, (path, commit) in enumerate(now.submodules.items()):
            if not beneath(path, stored):
                continue
            git = operators_git(Git(store.git.program), self._project.top / path)
            listing = await git("rev-list", "--objects", "--no-walk", "--missing=allow-any", commit)
            rows = (line.partition(" ") for line in listing.split("\n"))
            objects = (
                id
                for id, _, name in rows
                if not self._project.selection.is_withheld(f"{path}/{name}")
            )
            write_whole(folder / f"submodules/{number}/path", path)
            write_whole(folder / f"submodules/{number}/commit", f"{commit}\n")
            with (folder / f"submodules/{number}/pack").open("wb") as pack:
                await git(
                    "pack-objects", "-q", "--stdout", stdin=terminated(objects, "\n"), stdout=pack
                )

    def _add_empty_files_for_withheld(self, git_dir: Path) -> None:
        """Store an empty file under each withheld blob's id. At a gap, `git log -p` would die.

        Git checks an object's content against its id only in `fsck` and when it receives one. An
        object that leaves the copy is hashed anew, so these arrive as what they are.
        """
        for blob in self._store.withheld():
            write_whole(git_dir / "objects" / blob[:2] / blob[2:], zlib.compress(b"blob 0\0"))

    def _git(self, *more: Mount, max_file: int | None = None) -> Git:
        mount = self._copy.mount(self._copy.root, Path("/run/files"), "write")
        root = mount.target
        git = Git(self._store.git.program, root, {"GIT_DIR": str(root / ".git")})
        git = git.using(GIT_WORK_TREE=root, GIT_NO_REPLACE_OBJECTS=1)
        return replace(
            git, confine=self._copy.confining([mount, *self._copy.history_mounts, *more], max_file)
        )


def _parse_state(fields: list[str]) -> GitState:
    head, on, unfinished, tips = (each.removeprefix("=") for each in fields[:4])
    rows = [line.split(" ", 1) for line in tips.split("\n") if line]
    named = {name: CommitId(commit) for commit, name in rows}
    if not all(
        re.fullmatch("[0-9a-f]{40,64}", each) for each in [*named.values(), head or "0" * 40]
    ):
        raise ValueError("not an object's id")
    changes = zip(fields[5::2], fields[4::2], strict=True)
    return GitState(
        head=CommitId(head) or None,
        on=on if re.fullmatch(r"refs/heads/\S+", on) else None,
        tips=named,
        unfinished=next(
            (_UNFINISHED[each] for each in _UNFINISHED if each in unfinished.split()), ""
        ),
        staged={
            path: kind == "A" for path, kind in changes if not {".git", ".."} & {*path.split("/")}
        },
    )
