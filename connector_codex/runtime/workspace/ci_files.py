"""Which commits change what a CI service runs, with the repository's secrets, on a push."""

import posixpath
import re
from collections.abc import Collection

from connector_codex.runtime.git import Git, terminated
from connector_codex.runtime.workspace.names import beneath, folders_of
from connector_codex.runtime.workspace.objects import CommitId

_FOLDERS = (
    *(
        f".{forge}/{kind}"
        for forge in ("github", "gitea", "forgejo")
        for kind in ("workflows", "actions")
    ),
    *(".gitlab/ci", ".gitlab-ci", ".circleci", ".buildkite", ".woodpecker", ".semaphore"),
    *(".azure-pipelines", ".tekton", ".teamcity", ".builds", ".harness", ".cirrus.star"),
)
_FILES = re.compile(
    r"(.*/)?(jenkinsfile[^/]*|[^/]*\.jenkinsfile|[^/]*\.gitlab-ci\.ya?ml|action\.ya?ml)"
    r"|(.*/)?(azure-pipelines|cloudbuild|buildspec)[^/]*\.(ya?ml|json)"
    r"|\.(travis|drone|woodpecker|cirrus|build)\.(ya?ml|jsonnet|star)"
    r"|\.?(appveyor|buildkite|bitbucket-pipelines|bitrise|codemagic)\.ya?ml"
)
_MAX_LINKS = 40


async def changed_by(tip: CommitId, known: Collection[CommitId], git: Git) -> list[str]:
    """The CI files that any commit changes which the `known` commits lack.

    A merge changes only what git would not have merged so by itself.
    """
    revisions = terminated([tip, *(f"^{each}" for each in known)], "\n")
    paths: set[str] = set()
    for commits in (
        ("--max-parents=2", "--diff-merges=remerge"),
        ("--min-parents=3", "--diff-merges=first-parent"),  # Git cannot do such a merge again.
    ):
        listing = ("--format=", "--name-only", "--no-renames", "--ignore-submodules=none")
        paths |= {*await git.fields("log", *commits, *listing, "--stdin", stdin=revisions)}
    places = await _with_link_targets(tip, git) if paths else set()
    return sorted(path for path in paths if _is_among(path, places))


def _is_among(path: str, places: Collection[str]) -> bool:
    """A link or a submodule in place of a folder above one counts too. A disk may ignore case."""
    path = path.lower()
    return bool(_FILES.fullmatch(path)) or beneath(path, places) or path in folders_of(places)


async def _with_link_targets(tip: CommitId, git: Git) -> set[str]:
    """The CI folders, and wherever a link among the CI files leads."""
    rows = (line.split("\t", 1) for line in await git.fields("ls-tree", "-r", tip))
    links = {path: about.split()[2] for about, path in rows if about.startswith("120000")}
    places = {*_FOLDERS}
    for _ in range(_MAX_LINKS):
        if not (path := next((each for each in links if _is_among(each, places)), None)):
            break
        text = await git("cat-file", "blob", links.pop(path))
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), text)).lower()
        above = f"{path.lower()}/"
        inner = [each.removeprefix(above) for each in places if each.startswith(above)]
        places |= {posixpath.normpath(f"{target}/{each}") for each in inner or ["."]}
    return places
