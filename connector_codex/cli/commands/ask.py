"""`ask`: send one message, and print its answer."""

import os
import secrets
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio

from connector_codex.cli.config.destination import find_destination, person_member
from connector_codex.cli.config.flags import AskFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.event_loop import run_until_stopped
from connector_codex.cli.exits import EXIT_CODES, ExitCode, complain
from connector_codex.cli.terminal.answer import AnswerPrinter
from connector_codex.cli.terminal.stdin import piped_in
from connector_codex.client.ask import AskRequest, AskResult, ask, resume
from connector_codex.client.identity import history_of, own_name
from connector_codex.client.schema import OutputSchema
from connector_codex.client.uploads import LocalFile
from connector_codex.commands import Cancel, Get, New
from connector_codex.errors import SetupError
from connector_codex.protocol import Outcome, RequestOptions
from mesh import Access, Channel, Member

DEFAULT_TIMEOUT = 3600

_GOES_ON = "The work may go on. `ask --last` waits for its answer, and `ask /cancel` stops it."


def run(text: str, flags: Sources[AskFlags]) -> ExitCode:
    if flags.typed.new:
        flags = flags.ignoring_in_file("conversation")
    if flags.typed.conversation or flags.typed.last:
        flags = flags.ignoring_in_file("new")
    merged, destination = flags.merged, find_destination(flags)
    access, typed = destination.access, flags.typed
    member = person_member(access, own_name(merged.name, destination.peer))
    printer, timeout = AnswerPrinter(bool(merged.json)), merged.timeout or DEFAULT_TIMEOUT
    if merged.last:
        follows = typed.from_ or typed.commit or typed.pr
        if text or merged.image or merged.file or merged.new or follows:
            raise SetupError("--last sends nothing", "Leave out the message and its flags.")
        work = partial(
            _print_last, access, member, merged.conversation, printer, timeout, _folder(merged.out)
        )
    else:
        request = AskRequest(target=destination.target(merged.to), text=text)
        if request.target.startswith("#"):
            request = replace(request, target=destination.peer, channel=Channel(request.target[1:]))
        if request.command:  # `ask /commit` is about the task in hand.
            merged = flags.ignoring_in_file("from_", "commit", "pr").merged
        out = _folder(merged.out or (Path.cwd() if request.command is Get else None))
        work = partial(_send, access, member, _with_flags(request, merged), printer, timeout, out)
    with destination.explaining_no_broker():
        return run_until_stopped(work)


def _folder(out: Path | None) -> Path | None:
    """Check that files can be saved there, before any work is done."""
    if out is None:
        return None
    existing = next(each for each in (out, *out.parents) if os.path.lexists(each))
    if not (os.access(existing, os.W_OK | os.X_OK) and existing.is_dir()):
        raise SetupError(f"Cannot save files in {out}", "Give --out a folder that you can write.")
    return out


def _with_flags(request: AskRequest, flags: AskFlags) -> AskRequest:
    if flags.new and flags.conversation:
        raise SetupError("--new and --conversation exclude each other", "Give one of them.")
    settings = {"new --from": flags.from_, "model": flags.model, "effort": flags.effort}
    if flags.from_ and request.command is New:  # Or it would undo the `--from`.
        request = replace(request, text=f"{request.text} --from {settings.pop('new --from')}")
    return replace(
        request,
        commit=flags.commit,
        opens_a_pull_request=bool(flags.pr),
        conversation=f"new-{secrets.token_hex(4)}" if flags.new else flags.conversation,
        attached=(
            *(LocalFile.read(path, "image") for path in flags.image or ()),
            *(LocalFile.read(path, "file") for path in flags.file or ()),
        ),
        schema=OutputSchema.read(flags.output_schema) if flags.output_schema else None,
        settings=tuple(f"/{command} {value}" for command, value in settings.items() if value),
    )


async def _send(
    access: Access,
    member: Member,
    request: AskRequest,
    printer: AnswerPrinter,
    timeout: float,
    out: Path | None,
) -> ExitCode:
    answer = AskResult(printer, out)
    with anyio.move_on_after(timeout):
        await ask(access, member, await _with_stdin(request), answer)
    outcome = printer.print(answer, request.schema)
    if request.afterwards and not answer.follow_ups:
        printer.tell("Nothing was committed.")
    if outcome == "cancelled" and request.command is Cancel:
        return ExitCode.DONE
    return _exit_code(outcome, timeout, was_sent=answer.was_sent)


async def _print_last(
    access: Access,
    member: Member,
    conversation: str | None,
    printer: AnswerPrinter,
    timeout: float,
    out: Path | None,
) -> ExitCode:
    question = history_of(access).last_question(conversation)
    if question is None:
        raise SetupError("No `ask` is remembered here", "Give the flags that it was asked with.")
    options = RequestOptions.of(question.message) or RequestOptions()
    if out and options.files != "content":
        remedy = "Leave out --out. `ask /get PATH` then fetches a file that the answer names."
        raise SetupError("That was asked without --out, so no files come with it", remedy)
    schema = options.output_schema
    answer = AskResult(printer, out)
    with anyio.move_on_after(timeout):
        await resume(access, member, question, answer)
    outcome = printer.print(answer, OutputSchema(schema) if schema else None)
    return _exit_code(outcome, timeout, was_sent=True)


async def _with_stdin(request: AskRequest) -> AskRequest:
    if request.command:
        return request
    piped = await piped_in()
    if isinstance(piped, LocalFile):
        return replace(request, attached=(*request.attached, piped))
    parts = [part for part in (request.text, piped) if part.strip()]
    return replace(request, text="\n\n".join(parts))


def _exit_code(outcome: Outcome | None, timeout: float, *, was_sent: bool) -> ExitCode:
    if outcome:
        return EXIT_CODES[outcome]
    complain(f"No outcome after {timeout:g} s. {_GOES_ON if was_sent else 'Nothing was sent.'}")
    return ExitCode.UNKNOWN
