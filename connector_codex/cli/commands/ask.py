"""`ask`: send one message, and print its answer."""

from dataclasses import replace

import anyio

from connector_codex.cli.exits import EXIT_CODES, ExitCode, complain
from connector_codex.cli.terminal.answer import AnswerPrinter
from connector_codex.cli.terminal.stdin import piped_in
from connector_codex.client.ask import Answer, AskRequest, ask, resume
from connector_codex.client.identity import history_of
from connector_codex.client.schema import OutputSchema
from connector_codex.client.uploads import LocalFile
from connector_codex.errors import SetupError
from connector_codex.protocol import Outcome, RequestOptions
from mesh import Access, Member

_GOES_ON = "The work may go on. `ask --last` waits for its answer, and `ask /cancel` stops it."


async def _send(
    access: Access, member: Member, request: AskRequest, printer: AnswerPrinter, timeout: float
) -> ExitCode:
    answer = Answer(printer)
    with anyio.move_on_after(timeout):
        await ask(access, member, await _with_stdin(request), answer)
    outcome = printer.print(answer, request.schema)
    return _exit_code(outcome, timeout, was_sent=answer.was_sent)


async def _print_last(
    access: Access, member: Member, conversation: str | None, printer: AnswerPrinter, timeout: float
) -> ExitCode:
    question = history_of(access).last_question(conversation)
    if question is None:
        raise SetupError("No `ask` is remembered here", "Give the flags that it was asked with.")
    schema = (RequestOptions.of(question.message) or RequestOptions()).output_schema
    answer = Answer(printer)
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
