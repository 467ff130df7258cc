"""What the model is told about its files and its sandbox."""

import json
from collections.abc import Sequence

from connector_codex.settings import CodexSettings, WorkspaceMode

_COPY = (
    "The working folder is this conversation's own copy of the team's project. It has no remote. "
    "Work on the branch that is checked out, and come back to it after looking at another: other "
    "branches, stashes and worktrees are not delivered. "
)
_UNCOMMITTED = "The operator's uncommitted work, if any, is the top commit; leave it in place. "
_COMMIT = (
    "Your changes reach nobody until the person sends /commit, which puts your commits and what "
    "is uncommitted on a branch. /diff shows them the work, and /new --from REF starts a task on "
    "another branch or tag."
)
_FILES = {
    WorkspaceMode.COPY: _COPY + _UNCOMMITTED + _COMMIT,
    WorkspaceMode.ISOLATED: _COPY + _COMMIT,
    WorkspaceMode.SHARED: (
        f"{_COPY}{_UNCOMMITTED}When you answer, your changes to files that git does not ignore go "
        "into a folder that the whole team shares, so put nothing private there."
    ),
    WorkspaceMode.READ_ONLY: "The working folder is read-only. Give changes as a diff.",
}
_SANDBOX = (
    "Commands run in a sandbox that nothing can lift, so never ask to escalate. Its HOME, its "
    "$TMPDIR and any server that you start are this conversation's own, and last between commands. "
    "Files that your answer links are sent with it."
)

BEHIND = (
    "The project has changed since this conversation's copy was made. The copy has work of its "
    "own, so it has not followed. /sync brings it up to date."
)
NOT_RENEWED = (
    "The project's dependencies have changed, but the peer's disk has no room to copy them. This "
    "conversation still has the old ones."
)
RETURNED = "The project has changed, and the copy is back on its own branch with the new code."


def briefing(settings: CodexSettings) -> str:
    network = "The network is open."
    if not settings.network:
        reach = ", ".join(settings.allow_hosts) or "no host"
        network = f"HTTPS reaches {reach}. For another, the operator must add --allow-host NAME."
    return f"{_FILES[settings.workspace_mode]}\n\n{_SANDBOX} {network}"


def how_to_resolve(files: Sequence[str]) -> str:
    if not files:
        return "Finish it or abort it, and leave the work on the branch that the task began on."
    advice = (
        "Edit each file below so that it keeps the intent of both sides, and remove the conflict "
        "markers. Where there are none, one side deleted the file or it is binary. A file that is "
        "meant to hold such markers needs `conflict-marker-size=32` in .gitattributes."
    )
    return "\n".join([advice, *map(json.dumps, files[:200])])
