"""Printing what comes back to `ask`. The result goes to stdout, and all else to stderr."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from connector_codex.cli.exits import complain, tell
from connector_codex.client.ask import AskResult
from connector_codex.client.downloads import Download
from connector_codex.client.schema import OutputSchema
from connector_codex.protocol import Detail, Outcome, ReplyMark, Step
from connector_codex.text import one_line, printable

if TYPE_CHECKING:
    from connector_codex.cli.terminal.renderer import Renderer


@dataclass
class AnswerPrinter:
    as_json: bool

    @property
    def detail(self) -> Detail:
        return "live" if sys.stderr.isatty() else "summary"

    def show_steps(self, steps: Sequence[Step]) -> None:
        if sys.stderr.isatty():
            print(self._stderr.steps(steps), end="", file=sys.stderr)

    def tell(self, text: str) -> None:
        tell(text)

    def print(self, answer: AskResult, schema: OutputSchema | None) -> Outcome | None:
        """Print the result, and return the outcome of all that was asked for.

        That is `failed` if the schema does not fit or a file was not saved. After `--commit` or
        `--pr`, it is otherwise that command's.
        """
        text, outcome, checked = "".join(answer.parts), answer.outcome, None
        if schema and outcome == "completed":
            try:
                checked = schema.checked(text)
            except ValueError as error:
                outcome = "failed"
                tell(text)
                complain(f"That answer does not fit the schema: {error}. Ask again.")
        if answer.follow_ups:
            outcome = answer.latest.outcome
        if outcome == "completed" and answer.out and answer.mark.files:
            if not answer.downloads:  # The time ran out first.
                outcome = None
            elif any(each.problem for each in answer.downloads):
                outcome = "failed"
        if outcome == "completed" and len(answer.follow_ups) < answer.follow_ups_wanted:
            outcome = None  # The time ran out before the next could be sent.
        if sys.stderr.isatty():
            print(self._stderr.gap(), end="", file=sys.stderr)
        if self.as_json:
            print(json.dumps(_record(answer, checked or text, outcome)))
        elif checked:
            print(checked)
        elif text and not schema:
            _print_text(text, answer.mark)
        for download in answer.downloads:
            tell(str(download))
        if not answer.out and (files := answer.mark.files):
            paths = one_line(", ".join(file.path for file in files))
            tell(f"Linked files: {paths}. --out DIR saves such files, and /get PATH fetches one.")
        if sys.stderr.isatty():
            self._print_footer(answer.mark, is_committed=answer.branch is not None)
        return outcome

    def _print_footer(self, mark: ReplyMark, *, is_committed: bool) -> None:
        footer = self._stderr.footer(mark)
        if mark.changed and not is_committed and (name := mark.conversation):
            footer += self._stderr.quiet(
                f"To see them: cotal-codex ask --conversation {name} /diff"
            )
        print(footer, end="", file=sys.stderr)

    @cached_property
    def _stderr(self) -> "Renderer":
        from connector_codex.cli.terminal.renderer import Renderer  # A script need not load Rich.

        return Renderer(sys.stderr)


def _record(answer: AskResult, text: str, outcome: Outcome | None) -> dict[str, object]:
    summary = answer.mark.summary
    record: dict[str, object] = {
        "outcome": outcome or "unknown",
        "text": text,
        "notices": [notice for each in (answer, *answer.follow_ups) for notice in each.notices],
        "from": answer.sender,
        "conversation": answer.mark.conversation,
        "usage": summary and {"tokens": summary.tokens, "seconds": summary.seconds},
        "files": summary and summary.files,
        "branch": answer.branch,
        "pull_request": answer.pull_request,
        "nothing_to_commit": bool(answer.latest.mark.nothing_to_commit),
        "attachments": [
            {
                "path": each.file.path,
                "size": each.file.size,
                "saved": each.saved_as and str(each.saved_as),
            }
            for each in answer.downloads or map(Download, answer.mark.files or ())
        ],
    }
    if summary and summary.more_files:
        record["more_files"] = summary.more_files
    return record


def _print_text(text: str, mark: ReplyMark) -> None:
    if sys.stdout.isatty():
        from connector_codex.cli.terminal.renderer import Renderer

        print(Renderer(sys.stdout).body(text, mark), end="")
    else:
        print(printable(text).removesuffix("\n"))
