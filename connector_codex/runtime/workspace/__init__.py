"""Each scope's copy of the project, and the two ways by which its work goes home.

**The rule:** a branch or an `apply` holds all of a task's changes and nothing else, or is refused
with the reason and the next step.

A scope works on one *task* at a time. A task is a few commits in the *store*, a bare repository
of ours where all comparing and merging happens:

    base ───────────── given
      └── committed ── start ── the model's commits ── the copy's files

- `base` is where a named branch of the project's was. Only a command changes which branch.
- `given` adds the operator's uncommitted work. **The task's changes are given → files.**
- `committed` adds what `/commit` has put on the task's branch.
- `start` is `committed` with that same uncommitted work, and is the HEAD that the model gets. So
  `git stash` and `git clean` cannot take the operator's work out, and deleting it is a change.

Until the first `/commit`, `committed` is `base` and `start` is `given`. Then:

    /diff      shows the changes
    /commit    merges them onto `base`, and adds commits to `committed` until it has that tree
    /sync      merges them onto a new `given`, and rebases the commits
    apply      merges them into the operator's folder

For example, the operator is on `main` with an uncommitted debug line, and Ada asks for a fix. Her
copy's HEAD is `main` plus a commit of that line. Codex edits `app.py`. `/commit` makes `codex/fix`,
which is `main` plus the edit, without the debug line. The operator switches to `release`, and her
task stays on `main`. Once `main` has the edit, by merge or by squash, nothing is left of the task,
and the next one starts from the new `main`.

The modes are options of this one design. `isolated` gives no uncommitted work, `read-only` mounts
the copy so, and `shared` applies before each answer.

With `--remote`, the project's refs are those of the *mirror*, a second bare repository of ours.
`given` is then the base alone, and the task's branch is the one on the remote.

    workspaces       which folder each scope has     checks         settings that do not fit
    workspace        the front door for one scope    commands       what each command does
    following        keeping a copy up to date       outcomes       what the commands report
    shared_folder    applying before each answer     unused         pruning, and the spare
    idle_copies      when those are done             upgrade        old and damaged records
    current          a task's steps and its record   work           what in a copy is work
    commit, branch   /commit                         apply          the operator's files
    rebase           /sync                           patch          /get --patch
    checkout         the copy on the disk            reading        a file, from inside a sandbox
    bases            which refs a sender may use     objects        the store
    project          the operator's folder           listing        which of its paths a copy gets
    project_history  its commits                     watch          what has changed in a folder
    remote           git with their credentials      mirror         the remote's refs
    fetching         when a scope fetches            push           the branch, on the remote
    ci_files         what is not pushed              as_committed   submodules and LFS files

Code outside this package imports only what is named here.
"""

from connector_codex.runtime.workspace.branch import DEFAULT_MESSAGE, Person
from connector_codex.runtime.workspace.briefing import how_to_resolve
from connector_codex.runtime.workspace.checks import (
    check_folders,
    check_workspace,
    remote_url,
    try_remote,
)
from connector_codex.runtime.workspace.commit import BranchUpdate
from connector_codex.runtime.workspace.diff import MAX_DIFF_BYTES
from connector_codex.runtime.workspace.names import listed
from connector_codex.runtime.workspace.outcomes import (
    Applied,
    Committed,
    Diffed,
    Discarded,
    Outcome,
    Patched,
    Started,
    Synced,
    TaskStatus,
)
from connector_codex.runtime.workspace.push import Push
from connector_codex.runtime.workspace.reading import IsAFolder, NotRead
from connector_codex.runtime.workspace.repository import top_of
from connector_codex.runtime.workspace.upgrade import move_checkouts, remove_placeholders
from connector_codex.runtime.workspace.work import ModelNeeded
from connector_codex.runtime.workspace.workspace import Workspace
from connector_codex.runtime.workspace.workspaces import (
    Workspaces,
    branch_of,
    has_moved,
    project_of,
    scopes_of_branch,
    state_of_work,
)

__all__ = [
    "DEFAULT_MESSAGE",
    "MAX_DIFF_BYTES",
    "Applied",
    "BranchUpdate",
    "Committed",
    "Diffed",
    "Discarded",
    "IsAFolder",
    "ModelNeeded",
    "NotRead",
    "Outcome",
    "Patched",
    "Person",
    "Push",
    "Started",
    "Synced",
    "TaskStatus",
    "Workspace",
    "Workspaces",
    "branch_of",
    "check_folders",
    "check_workspace",
    "has_moved",
    "how_to_resolve",
    "listed",
    "move_checkouts",
    "project_of",
    "remote_url",
    "remove_placeholders",
    "scopes_of_branch",
    "state_of_work",
    "top_of",
    "try_remote",
]
