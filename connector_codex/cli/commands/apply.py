"""`apply`: putting a scope's work into the operator's own folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from connector_codex.cli.config.flags import ApplyFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.event_loop import run_until_stopped
from connector_codex.cli.exits import ExitCode
from connector_codex.cli.find_peer import saved_settings
from connector_codex.errors import SetupError
from connector_codex.host.request import ScopeId
from connector_codex.host.store.names import ScopeNames
from connector_codex.host.store.status import ScopeStatus, read_status, reading
from connector_codex.runtime import StoredConversations, Workspace
from connector_codex.runtime.workspace import Applied, Workspaces, branch_of
from connector_codex.settings import CodexSettings
from connector_codex.text import counted, one_line


@dataclass(frozen=True)
class _Candidate:
    status: ScopeStatus
    slug: str


def run(named: str | None, flags: Sources[ApplyFlags]) -> ExitCode:
    settings = saved_settings(flags)
    settings = replace(settings, trusted=(*settings.trusted, *(flags.merged.protect or ())))

    async def report() -> None:
        print(await apply(settings, named))

    return run_until_stopped(report)


async def apply(settings: CodexSettings, named: str | None) -> str:
    """Apply the work of a scope, channel, person, conversation or branch, and say what was done."""
    report = read_status(settings.state_dir)
    workspaces = StoredConversations(settings).workspaces()
    scopes = (_Candidate(scope, ScopeId.parse(scope.scope).slug) for scope in report.scopes)
    candidates = [each for each in scopes if workspaces.has_task(each.slug)]
    meant = _called(named, candidates, settings) if named else candidates
    with_work = [each for each in meant if await _may_have_work(workspaces, each)]
    if len(with_work) > 1:
        raise SetupError(f"Several conversations have work. Name one: {_choices(with_work)}.")
    if not with_work:
        if meant or not named or named.startswith(("dm:", "channel:", "seat:")):
            return "There is no work to apply."
        others = f" These have a copy: {_choices(candidates)}." if candidates else ""
        raise SetupError(f"No conversation of {one_line(named)} has a copy.{others}")
    (chosen,) = with_work
    if report.running and chosen.status.open_requests:
        raise SetupError("Codex is still working there. Wait for its answer, or /cancel.")
    workspace = workspaces.saved(chosen.slug)
    return _report(await workspace.apply(), workspace)


async def _may_have_work(workspaces: Workspaces, candidate: _Candidate) -> bool:
    """A copy that cannot be read might have some. That is reported only if it is the one meant."""
    try:
        return await workspaces.saved(candidate.slug).has_work()
    except SetupError:
        return True


def _report(applied: Applied, workspace: Workspace) -> str:
    """List every path, since `git status` will not show those that git ignores."""
    aside = f"what Codex left on {one_line(', '.join(applied.aside))}"
    if applied.aside and not applied.changes:
        raise SetupError(
            f"Nothing was applied: the only new work is {aside}",
            "Ask it to bring that onto the branch that is checked out.",
        )
    if not applied.changes:
        return f"{workspace.folder} has that work already."
    lines = [f"Changed {counted(len(applied.changes), 'file')} in {workspace.folder}:"]
    for path, is_written in applied.changes.items():
        shown = path if path.isprintable() else ascii(path)
        lines.append(f"  {shown}" if is_written else f"  {shown} (deleted)")
    if applied.aside:
        lines.append(f"Not included: {aside}.")
    return "\n".join(lines)


def _called(
    word: str, candidates: Sequence[_Candidate], settings: CodexSettings
) -> list[_Candidate]:
    state = settings.state_dir
    if on_the_branch := [each for each in candidates if branch_of(state, each.slug) == word]:
        return on_the_branch
    with reading(state) as db:
        called = ScopeNames(db).scopes_called(word)
    scopes = {*map(str, called)}
    # Anyone can take any name, so the one who has work may not be the one who is meant.
    if len({(each.kind, each.name) for each in called}) > 1:
        raise SetupError(
            f"More than one sender goes by {one_line(word)}",
            f"Name a branch, or one of these: {one_line(', '.join(sorted(scopes)))}.",
        )
    return [each for each in candidates if each.status.scope in scopes]


def _choices(candidates: Sequence[_Candidate]) -> str:
    return ", ".join(
        f"{one_line(each.status.name or '?')} ({each.status.scope})" for each in candidates
    )
