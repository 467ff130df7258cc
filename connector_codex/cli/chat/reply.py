"""What comes back to `ask`. The result goes to stdout, and all else to stderr."""

import json
import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from connector_codex.cli.chat.inputs import OutputSchema
from connector_codex.cli.chat.questions import EXIT_CODES, is_result, mark_of
from connector_codex.cli.exits import ExitCode, complain
from connector_codex.cli.text import printable
from connector_codex.protocol import Interest, Mark, Outcome
from mesh import Delivery

if TYPE_CHECKING:
    from connector_codex.cli.chat.rendering import Painter


@dataclass
class Reply:
    schema: OutputSchema | None = None
    as_json: bool = False
    is_an_aside: bool = False
    """It is to a command of our own, so none of it is the result."""
    sender: str | None = None
    mark: Mark = field(default_factory=lambda: Mark(type="progress"))
    """That of its latest message."""
    parts: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)

    @property
    def outcome(self) -> Outcome | None:
        return self.mark.outcome

    @property
    def interest(self) -> Interest | None:
        return "live" if sys.stderr.isatty() else "summary"

    def add(self, delivery: Delivery) -> None:
        message, mark = delivery.message, mark_of(delivery.message)
        if message.id in self.seen:
            return
        self.seen.add(message.id)
        self.sender, self.mark = delivery.sender, mark
        if mark.steps:
            if sys.stderr.isatty():
                print(self._beside.steps(mark.steps), end="", file=sys.stderr)
        elif is_result(mark) and not self.is_an_aside:
            self.parts.append(message.text)
        else:
            self.notices.append(message.text)
            print(printable(message.text), file=sys.stderr)

    def print(self) -> ExitCode:
        text, outcome, checked = "".join(self.parts), self.outcome, ""
        if self.schema and outcome == "completed":
            try:
                checked = self.schema.checked(text)
            except ValueError as error:
                outcome = "failed"
                print(printable(text), file=sys.stderr)
                complain(f"That answer does not fit the schema: {error}. Ask again.")
        if sys.stderr.isatty():
            print(self._beside.gap(), end="", file=sys.stderr)
        if self.as_json:
            print(json.dumps(self._record(text, outcome)))
        elif self.schema:
            print(checked, end="\n" * bool(checked))
        elif text:
            self._print_text(text)
        if sys.stderr.isatty():
            self._print_footer()
        return EXIT_CODES[outcome] if outcome else ExitCode.UNKNOWN

    def _record(self, text: str, outcome: Outcome | None) -> dict[str, object]:
        summary = self.mark.summary
        return {
            "outcome": outcome or "unknown",
            "text": text,
            "notices": self.notices,
            "from": self.sender,
            "conversation": self.mark.conversation,
            "usage": summary and {"tokens": summary.tokens, "seconds": summary.seconds},
            "files": summary and summary.files,
            **({"more_files": summary.more_files} if summary and summary.more_files else {}),
        }

    def _print_text(self, text: str) -> None:
        if sys.stdout.isatty():
            from connector_codex.cli.chat.rendering import Painter

            print(Painter(sys.stdout).body(text, self.mark), end="")
        else:
            print(printable(text).removesuffix("\n"))

    def _print_footer(self) -> None:
        footer = self._beside.footer(self.mark)
        if self.mark.changed and (name := self.mark.conversation):
            footer += self._beside.quiet(
                f"To see them: cotal-codex ask --conversation {name} /diff"
            )
        print(footer, end="", file=sys.stderr)

    @cached_property
    def _beside(self) -> "Painter":
        from connector_codex.cli.chat.rendering import Painter  # A script need not wait for it.

        return Painter(sys.stderr)
