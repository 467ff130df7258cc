"""Files that git does not ignore now, but did under another branch's or an earlier rule.

`local.cfg` is ignored on `main`. The operator checks out an old branch whose `.gitignore` lacks the
rule, and git lists the file as untracked, like new work. It must not reach senders for that. So an
untracked path goes on counting as ignored, until it is added to git, if:

- an earlier snapshot saw it ignored, or
- the default branch ignores it, or
- it has not changed since the operator left a commit that ignores it.

The last two cover a switch that was made while the peer was not looking.
"""

import math
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress

from connector_codex.runtime.git import Git, terminated
from connector_codex.runtime.workspace import names
from connector_codex.runtime.workspace.objects import ObjectStore
from connector_codex.runtime.workspace.repository import Repository
from connector_codex.state import write_whole

MAX_SWITCHES = 20
"""How far back in the operator's reflog we look."""

_DEFAULT = ("refs/remotes/origin/HEAD", "refs/heads/main", "refs/heads/master")
_SWITCH = re.compile(rb"^(\w+) \w+ .*> (\d+) \S+\t(?:checkout|reset|rebase \(start\)):", re.M)


async def once_ignored(
    untracked: Collection[str],
    ignored: Sequence[str],
    store: ObjectStore,
    repository: Repository | None,
) -> set[str]:
    """Find the files and folders that cover such untracked paths. `ignored` is noted for later."""
    note, before = store.path / "ignored", set[str]()
    with suppress(FileNotFoundError):
        before = {*os.fsdecode(note.read_bytes()).split("\0")[:-1]}
    found = before & {*untracked, *names.folders_of(untracked)}
    others = [path for path in untracked if not names.beneath(path, found)]
    if repository and others:
        found |= await _ignored_elsewhere(others, store, repository)
    if (now := {*ignored, *found}) != before:
        write_whole(note, terminated(sorted(now)), durably=True)
    return found


async def _ignored_elsewhere(
    paths: Sequence[str], store: ObjectStore, repository: Repository
) -> set[str]:
    files = [".gitignore", *(f"{each}/.gitignore" for each in sorted(names.folders_of(paths)))]
    files = [file for file in files if "\n" not in file]
    left_at = {**_commits_left(repository), **dict.fromkeys(_DEFAULT, math.inf)}
    questions = (f"{commit}:{file}" for commit in ("HEAD", *left_at) for file in files)
    lookup = ("cat-file", "--batch-check=%(objecttype) %(objectname)")
    answers = (await repository.git(*lookup, stdin=terminated(questions, "\n"))).split("\n")
    current, *elsewhere = (
        frozenset(
            (file, answer.removeprefix("blob "))
            for file, answer in zip(files, answers[start : start + len(files)], strict=True)
            if re.fullmatch(r"blob \w{40,}", answer)
        )
        for start in range(0, len(answers), len(files))
    )
    # The commits come in the order in which they were left, so the latest time wins.
    in_force_until = dict(zip(elsewhere, left_at.values(), strict=True))
    found = set()
    for rules, until in in_force_until.items():
        for path in await _matching(paths, rules, store, repository.git) if rules - current else ():
            with suppress(OSError):
                if os.lstat(repository.git.cwd / path).st_mtime < until + 1:
                    found.add(path)
    return found


def _commits_left(repository: Repository) -> dict[str, float]:
    """The commits that the operator last switched away from, each with when, the oldest first."""
    left: dict[str, float] = {}
    with suppress(OSError):
        switches = _SWITCH.findall((repository.own / "logs/HEAD").read_bytes())
        for commit, time in switches[-MAX_SWITCHES:]:
            left.pop(commit.decode(), None)
            left[commit.decode()] = int(time)
    return left


async def _matching(
    paths: Sequence[str], rules: Collection[tuple[str, str]], store: ObjectStore, git: Git
) -> list[str]:
    """The paths that these `.gitignore` files ignore. Each is given as its path and its blob."""
    async with store.temp_dir() as folder:
        for file, blob in rules:
            write_whole(folder / file, os.fsencode(await git("cat-file", "blob", blob)))
        git = store.git.using(folder, GIT_WORK_TREE=folder, GIT_LITERAL_PATHSPECS=0)
        question = terminated(f"./{path}" for path in paths)
        found = await git("check-ignore", "-z", "--no-index", "--stdin", stdin=question, ok=(0, 1))
    return [path.removeprefix("./") for path in found.split("\0")[:-1]]
