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
from connector_codex.runtime import Saved, saved_copy
from connector_codex.settings import CodexSettings
from connector_codex.text import counted, one_line, shortened

MAX_SHOWN = 40


@dataclass(frozen=True)
class _Candidate:
    status: ScopeStatus
    copy: Saved


def run(named: str | None, flags: Sources[ApplyFlags]) -> ExitCode:
    settings = saved_settings(flags)
    settings = replace(settings, trusted=(*settings.trusted, *(flags.merged.protect or ())))

    async def report() -> None:
        print(await apply(settings, named))

    return run_until_stopped(report)


async def apply(settings: CodexSettings, named: str | None) -> str:
    """Apply the work of a scope, channel, person, conversation or branch, and say what was done."""
    report = read_status(settings.state_dir)
    copies = (
        (scope, saved_copy(settings, ScopeId.parse(scope.scope).slug)) for scope in report.scopes
    )
    candidates = [_Candidate(scope, copy) for scope, copy in copies if copy]
    meant = _called(named, candidates, settings) if named else candidates
    with_work = [each for each in meant if await each.copy.has_work()]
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
    changed = await chosen.copy.apply()
    if not changed:
        return f"{chosen.copy.folder} has that work already."
    lines = [f"  {one_line(path)}" for path in shortened(changed, MAX_SHOWN)]
    count = counted(len(changed), "file")
    return "\n".join([f"Changed {count} in {chosen.copy.folder}:", *lines])


def _called(
    word: str, candidates: Sequence[_Candidate], settings: CodexSettings
) -> list[_Candidate]:
    if on_the_branch := [each for each in candidates if each.copy.branch == word]:
        return on_the_branch
    with reading(settings.state_dir) as db:
        scopes = {*map(str, ScopeNames(db).scopes_called(word))}
    return [each for each in candidates if each.status.scope in scopes]


def _choices(candidates: Sequence[_Candidate]) -> str:
    return ", ".join(
        f"{one_line(each.status.name or '?')} ({each.status.scope})" for each in candidates
    )
