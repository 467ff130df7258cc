"""What the model is told about its files and its sandbox.

The briefing depends on the settings alone, so every request of a thread begins with the same words
and the provider's cache holds. Whatever happens later is a note in the next turn's input.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

from connector_codex.runtime.workspace.checkout import Renewal
from connector_codex.runtime.workspace.names import listed
from connector_codex.runtime.workspace.repository import short
from connector_codex.runtime.workspace.task import ScopePaths, Task
from connector_codex.settings import ApprovalMode, CodexSettings, WorkspaceMode, spell_size
from connector_codex.state import write_whole

_COPY = "You work in this conversation's own copy of the project, with no remote. "
_LEFT_OUT = (
    "It lacks secrets and most of what git ignores, such as build output. It has whatever "
    "dependency folders the operator has, so do not reinstall those. "
)
_AS_COMMITTED = "It has only what is committed, so no installed dependencies. "
_INCLUDE = "The operator can add an ignored path with --include.\n"
_ONE_BRANCH = (
    "Leave your work on the branch that is checked out: other branches, stashes and worktrees are "
    "not delivered. "
)
_UNCOMMITTED = "Keep the commit of the operator's uncommitted work, if there is one. "
_COMMIT = (
    "Changes reach nobody until a person sends /commit, which puts them on a branch. They can also "
    "send /diff, /sync to catch up, or /new --from REF to start from another ref."
)
_PULL_REQUEST = (
    "Whatever its name, that is the pull request's branch, and you cannot fetch its base. If the "
    "two conflict, the base is merged in before your turn, and you are told. Nobody can send a "
    "slash command here: a reviewer can update the branch on the forge."
)
_NO_CI = " A change to a CI workflow is not pushed."
_PUSHED = " /commit also pushes the branch."
_PUSHED_WITHOUT_CI = " /commit also pushes the branch, unless it changes a CI workflow."
_APPLIED = (
    "When you answer, changes that git does not ignore go into a folder that the team shares, so "
    "put nothing private there."
)
_FILES = {
    WorkspaceMode.COPY: (_COPY, _LEFT_OUT, _INCLUDE, _ONE_BRANCH, _UNCOMMITTED, _COMMIT),
    WorkspaceMode.ISOLATED: (_COPY, _AS_COMMITTED, _INCLUDE, _ONE_BRANCH, _COMMIT),
    WorkspaceMode.SHARED: (_COPY, _LEFT_OUT, _INCLUDE, _ONE_BRANCH, _UNCOMMITTED, _APPLIED),
    WorkspaceMode.READ_ONLY: (_COPY, _LEFT_OUT, _INCLUDE, "It is read-only: answer with a diff."),
}
_SANDBOX = (
    "Whatever else you were told, commands run in a sandbox that cannot be lifted: never ask to "
    "escalate. They get {memory} of memory and {disk} of disk. HOME and $TMPDIR are yours, and "
    "last. Servers end when the conversation goes idle. Chromium needs --no-sandbox."
)
_LINKED = "Files that your answer links are sent with it."
_MORE_HOSTS = "The operator can open a host with --allow-host."

FOLLOWED = "Your files have been updated from the project. Read them again before relying on them."
_COPY_GONE = "Your copy was deleted. The next command gets a new one, of the project as it is now."
_COMMITTED = (
    "Your delivered work is on the branch {}. If others have added commits there, your files have "
    "changed with them."
)
_WAS_APPLIED = "The operator has applied your work to their folder."
BEHIND = (
    "The project has changed since this conversation's copy was made. The copy has work of its "
    "own, so it has not followed."
)
NOT_RENEWED = (
    "The project's dependencies have changed, but the peer's disk has no room to copy them. This "
    "conversation still has the old ones."
)
_RENEWED = (
    "These ignored paths were made as the project has them, and whatever you had running was "
    "stopped: {}."
)
RETURNED = "The project has changed, and the copy is back on its own branch with the new code."


def briefing(settings: CodexSettings, *, is_pull_request: bool = False) -> str:
    memory, disk = spell_size(settings.max_memory), spell_size(settings.max_disk)
    sandbox = _SANDBOX.format(memory=memory, disk=disk)
    files = "".join(_FILES[settings.workspace_mode])
    if is_pull_request:
        delivery = _PULL_REQUEST + ("" if settings.allow_ci_changes else _NO_CI)
        files = files.replace(_UNCOMMITTED, "").replace(_COMMIT, delivery)
        return f"{files}\n{sandbox} {_network(settings)}"
    if settings.remote and _COMMIT in files:
        files += _PUSHED if settings.allow_ci_changes else _PUSHED_WITHOUT_CI
    return f"{files}\n{sandbox} {_LINKED} {_network(settings)}"


def _network(settings: CodexSettings) -> str:
    if settings.network:
        return "The network is open."
    if settings.is_offline:
        return f"There is no network, so tools are set to work offline. {_MORE_HOSTS}"
    rule = f"A proxy is the only way out. {_MORE_HOSTS}"
    if settings.approvals is ApprovalMode.ASK:
        rule = "A proxy is the only way out, and asks an operator about any host that is not open."
    return f"{rule} Open now: {', '.join(settings.allow_hosts) or 'none'}."


class News:
    """What has become of a scope's task since the model last heard.

    What it has heard is kept on the disk, since `apply` is another process and may come days later.
    """

    def __init__(self, paths: ScopePaths, *, is_shared: bool) -> None:
        self._paths = paths
        self._file = paths.records / "told.json"
        self._is_shared = is_shared

    def take(self) -> list[str]:
        """Return the notes that are due. Each is given once."""
        task, told = self._paths.read_task(), self._read()
        now = self._facts(task) if task else {}
        if now != told:
            self._write(now)
        if not task:
            return [_COPY_GONE] if told else []
        branch = short(task.branch.ref) if task.branch else ""
        notes = {
            "committed": _COMMITTED.format(branch),
            "applied": _WAS_APPLIED,
            "given": FOLLOWED,
        }
        due = [notes[fact] for fact in now if told and now[fact] != told.get(fact)]
        return [*due, _RENEWED.format(told["renewed"])] if "renewed" in told else due

    def note_renewal(self, renewal: Renewal) -> None:
        """Keep a note that dependencies were replaced, if the model has seen the copy."""
        if (paths := [*renewal.paths, *renewal.removed]) and (told := self._read()):
            self._write(told | {"renewed": listed(paths)})

    def note_first_copy(self) -> None:
        """Start from the task as it is, if this is the first that the model sees of it."""
        if not self._read():
            self.take()

    def _facts(self, task: Task) -> dict[str, str]:
        facts: dict[str, str] = {}
        if task.branch and task.branch.tip and task.is_published:
            facts["committed"] = task.branch.tip
        if task.applied and task.applied[0] != task.given.files and not self._is_shared:
            facts["applied"] = task.applied[0]
        return facts | {"given": task.given.files}

    def _write(self, told: dict[str, str]) -> None:
        with suppress(OSError):  # A full disk must not stop the turn that could clear it.
            write_whole(self._file, json.dumps(told))

    def _read(self) -> dict[str, str]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self._file.read_bytes()))
        return {}


def other_lock_files(files: Sequence[str]) -> str:
    return (
        "Your dependency folders were installed for other versions of these files, so packages "
        f"may be missing or out of date: {', '.join(map(json.dumps, files[:20]))}. Install again "
        "if you need to and can. Otherwise say so when a test fails for that reason."
    )


def how_to_resolve(files: Sequence[str]) -> str:
    if not files:
        return "Finish it or abort it, and leave the work on the branch that the task began on."
    advice = (
        "Edit each file below so that it keeps the intent of both sides, and remove the conflict "
        "markers. Where there are none, one side deleted the file or it is binary. A name with "
        "`~project` or `~conversation` in it is that side's file, where the other has a folder or "
        "a link: move it or delete it. A file that is meant to hold such markers needs "
        "`conflict-marker-size=32` in .gitattributes."
    )
    return "\n".join([advice, *map(json.dumps, files[:200])])
