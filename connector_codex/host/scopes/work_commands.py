"""The replies to the slash commands that show a scope's work, deliver it, or start over."""

import re

from connector_codex.errors import SetupError
from connector_codex.host.conversation.events import CommandDone, CommandNeedsModel
from connector_codex.host.request import FileContent, NothingToCommit, ReplyAddress, clip
from connector_codex.protocol import MAX_ATTACHED
from connector_codex.runtime import workspace
from connector_codex.runtime.workspace import listed
from connector_codex.text import counted

PATCH_NAME = "work.patch"

_TOO_LARGE = f"is over the limit of {MAX_ATTACHED // 10**6} MB"


def status(task: workspace.TaskStatus) -> str:
    """Describe the files for `/status`."""
    if task.is_merged:
        rest = "The next message starts a new task"
        if task.is_edited or task.is_unpushed:
            rest = "There is later work, for which /pr opens another"
        return f"the pull request for {task.branch} was merged. {rest}"
    if task.is_edited:
        text = "changed, and not all committed"
    else:
        text = "committed" if task.branch else "as the project has them"
    if task.branch:
        text += f" to {task.branch}"
    if task.is_unpushed:
        text += ", but not pushed"
    if task.is_branch_deleted:
        text += ", which has since been deleted"
    return f"{text}. The project has moved on since; /sync catches up" if task.is_behind else text


def base(task: workspace.TaskStatus) -> str:
    text = task.base or "the folder as it is"
    if task.operators_branch:
        text += f". The operator is now on {task.operators_branch}; /new starts a task there"
    return text


def diffed(result: workspace.Diffed, *, stat: bool) -> str:
    text = "No changes."
    if patch := result.patch.text:
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", patch))])
        text = f"{fence}{'' if stat else 'diff'}\n{patch}\n{fence}"
    if result.patch.is_cut:
        limit = workspace.MAX_DIFF_BYTES // 1000
        text += (
            f"\n\nThat is only the first {limit} kB. Try /diff --stat or /diff PATH, or "
            "/get --patch for all of it."
        )
    return "\n\n".join([text, *_left_out(result)])


async def get(files: workspace.Workspace, path: str | None, asker: ReplyAddress) -> CommandDone:
    """Carry out `/get`: read the file at `path`, or with None make the patch."""
    if asker.files != "content":
        cause = "Your client cannot receive files"
        raise SetupError(cause, "Send that with `cotal-codex chat` or `cotal-codex ask`.")
    if path is None:
        return _patch(await files.patch(limit=MAX_ATTACHED + 1))
    shown = listed([clip(path, 200)])
    try:
        content = await files.read_file(path, limit=MAX_ATTACHED + 1)
    except workspace.NotRead as error:
        remedy = "Give a file's path from the working folder, or have Codex pack a folder."
        return CommandDone(f"Cannot get {shown}: {error}. {remedy}", "refused")
    if len(content) > MAX_ATTACHED:
        return CommandDone(f"{shown} {_TOO_LARGE}. Have Codex compress or split it.", "refused")
    text = f"Here is {shown} ({counted(len(content), 'byte')})."
    return CommandDone(text, enclosed=(FileContent(path, content),))


def _patch(result: workspace.Patched) -> CommandDone:
    if not result.content:
        text = "There is no patch, since this conversation has changed nothing that a clone has."
        return CommandDone(" ".join([text, *_left_out(result)]), "refused")
    if len(result.content) > MAX_ATTACHED:
        return CommandDone(f"The patch {_TOO_LARGE}. /commit puts the work on a branch.", "refused")
    where = "a copy of the project's folder"
    if result.commit:
        where = f"a clone that has {f'{result.base} at ' if result.base else ''}{result.commit}"
        where += " checked out"
    text = f"Here is all the work. Run `git apply` on it at the top of {where}."
    return CommandDone(
        " ".join([text, *_left_out(result)]), enclosed=(FileContent(PATCH_NAME, result.content),)
    )


def committed(result: workspace.Committed) -> str:
    published = result.published
    if published is None:
        text = "Nothing to commit."
        if result.leaves_changes:
            text += (
                " The work only takes back changes that the operator has not committed. They can "
                "take it with `cotal-codex apply`."
            )
    elif published.summary is None:
        text = f"Nothing new to commit. The work is on the branch {published.branch}."
    else:
        text = f"Committed {published.commit[:7]} to the branch {published.branch}: "
        text += f"{published.summary}."
        if result.base:
            text += f" It builds on {result.base}."
        if result.is_unsigned:
            text += " The operator signs commits, and these are unsigned."
    return " ".join([text, *_left_out(result), *(_pushed(published) if published else [])])


def not_committed(result: workspace.Committed, advice: str) -> CommandDone:
    """Refuse a command that made no branch, and mark the reply if there is no work at all."""
    has_work = result.published or result.leaves_changes or result.aside or result.is_backport
    enclosed = () if has_work else (NothingToCommit(),)
    return CommandDone(f"{committed(result)} {advice}", "refused", enclosed)


def _pushed(update: workspace.BranchUpdate) -> list[str]:
    """The link comes last, so that nothing after it is taken for a part of it."""
    push, said = update.push, []
    if not push:
        return []
    if update.replaces:
        said.append(
            f"It is a new branch, since going on with {update.replaces} would have overwritten "
            "commits there."
        )
    if not update.is_local:
        said.append("The branch in the operator's own repository has not moved.")
    if push.failure:
        return [
            *said,
            f"{'Not pushed' if update.summary else 'Nothing was pushed'}. {push.failure}",
        ]
    said.append(f"Pushed to {push.remote}." if update.summary else f"{push.remote} has it.")
    return [*said, f"The remote's link: {push.link}"] if push.link else said


def synced(result: workspace.Synced) -> str:
    name = result.base or "the project"
    said = [f"This conversation's copy is up to date with {name}."]
    if result.commit:
        said = [f"This conversation's work is now on {name}, at {result.commit}."]
    if result.in_lost_folders:
        said.append(
            f"The project has renamed or deleted the folder of {listed(result.in_lost_folders)}, "
            "which the work adds. Ask Codex whether that should move."
        )
    return " ".join([*said, *_left_out(result)])


def started(result: workspace.Started) -> str:
    """Say what `/new` has done with the files."""
    name = result.base or "the project"
    if result.keeps_work:
        which = "is not pushed" if result.is_unpushed else "no branch has"
        text = (
            f"Its files stay as they were, on {name}, since they hold work that {which}. "
            "/commit keeps it, and /discard drops it."
        )
    elif result.continued_branch:
        text = f"It goes on with the branch {result.continued_branch}, which builds on {name}."
    else:
        text = f"Its files are those of {name}."
    if result.earlier_branch:
        text += f" The earlier work is on {result.earlier_branch}."
    return " ".join([text, *_left_out(result)])


def discarded(result: workspace.Discarded) -> str:
    if result.files is None:
        return "Discarded this conversation's copy, which could not be read."
    gone = [*result.aside]
    if result.files:
        gone.insert(
            0, f"the changes to {counted(len(result.files), 'file')} ({listed(result.files, 30)})"
        )
    if result.ignored:
        gone.append(f"what git ignores ({listed(result.ignored)})")
    said = [
        f"Discarded {'; '.join(gone)}." if gone else "There was no uncommitted work to discard."
    ]
    if result.branch:
        said.append(f"The branch {result.branch} stays.")
    if result.was_applied:
        said.append("What was applied stays in the operator's folder.")
    return " ".join([*said, "The next message starts a new task."])


def handed_over(needed: workspace.ModelNeeded, *, commits: bool) -> CommandNeedsModel:
    """Word a command's request to the model, and the notice for its sender.

    `commits` is whether the command would have made a commit.
    """
    cause = f"Nothing was committed. {needed.cause}" if commits else needed.cause
    return CommandNeedsModel(
        task=(
            f"{cause}. Finish that now. Then check the result, say what you did, and say that "
            f"/commit will put it on the branch.\n{workspace.how_to_resolve(needed.files)}"
        ),
        notice=(
            f"{cause}. I have asked Codex to finish that. Once it has answered, check the work "
            "with /diff."
        ),
    )


def _left_out(result: workspace.Outcome) -> list[str]:
    said = []
    if result.not_fetched:
        said.append(f"{result.not_fetched}, so that is as it was last fetched.")
    if paths := listed(result.renewed.paths):
        said.append(f"Copied {paths} from the project again, and stopped what was running here.")
    if removed := listed(result.renewed.removed):
        said.append(f"Removed the ignored files of {removed}, which the project no longer has.")
    if lost := listed(result.renewed.lost):
        said.append(f"What only this conversation had installed there is gone: {lost}.")
    if result.is_backport:
        said.append(
            f"Codex has made changes on {result.elsewhere} that the task's base has already. "
            f"Send /new --from {result.elsewhere} to keep them there."
        )
    elif result.elsewhere:
        said.append(
            f"Codex has moved the copy onto {result.elsewhere}, whose own changes are not part of "
            "the work."
        )
    if result.aside:
        said.append(
            f"Not included: what Codex left on {listed(result.aside)}. Ask it to bring that onto "
            "the branch that is checked out, or to delete it."
        )
    return said
