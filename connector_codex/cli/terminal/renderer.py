"""How messages look at a terminal. Nothing that a sender writes reaches Rich as markup."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from rich.console import Console
from rich.segment import Segment, Segments
from rich.text import Text

from connector_codex.cli.terminal import markdown
from connector_codex.client.questions import mark_of
from connector_codex.protocol import ReplyMark, RequestOptions, Step
from connector_codex.text import counted, one_line, printable
from mesh import Channel, Delivery

MAX_MARKDOWN = 64_000
"""The most characters that are laid out. A longer text would take seconds, and is shown as is."""
NAMED_FILES = 3

_NOTICE_STYLES = {"completed": "", "failed": "red"}
_PLAN = {"[x]": ("✓", "dim"), "[>]": ("▸", "bold"), "[ ]": ("·", "")}


class Renderer:
    """Turns messages into whole lines for a terminal.

    Bodies are indented by `indent`, so that none can pass for somebody else's heading.
    """

    def __init__(self, terminal: TextIO, *, indent: str = "") -> None:
        self._console = Console(file=terminal)
        self._indent = indent
        self._last_step: Step | None = None

    def received(self, delivery: Delivery) -> str:
        message, mark = delivery.message, mark_of(delivery.message)
        name = one_line(message.sender.name) or delivery.sender
        if mark.type == "progress":
            return self.remark(f"{name} · {one_line(message.text)}", "dim")
        place = f" in #{delivery.address.name}" if isinstance(delivery.address, Channel) else ""
        options = RequestOptions.of(message) or RequestOptions()
        if place and (topic := mark.conversation or options.conversation):
            place += f" ({topic})"
        heading = self._heading((name, "bold magenta"), place)
        body = self.body(message.text or "(a message with no text)", mark)
        return f"{heading}{body}{self.footer(mark)}\n"

    def typed(self, name: str, target: str, line: str) -> str:
        heading = self._heading((one_line(name), "bold cyan"), f" to {one_line(target)}")
        return f"{heading}{self._draw([Text(printable(line))])}\n"

    def remark(self, text: str, style: str) -> str:
        return f"{self.gap()}{self._draw(self._prose(printable(text), style))}\n"

    def quiet(self, text: str) -> str:
        return self._draw([Text(printable(text), "dim")])

    def gap(self) -> str:
        """The blank line that ends a run of steps."""
        gap = "\n" if self._last_step else ""
        self._last_step = None
        return gap

    def body(self, text: str, mark: ReplyMark) -> str:
        text = printable(text)
        # Of notices, only /diff is Markdown.
        if mark.type != "notice" or (mark.outcome and text.startswith("```")):
            return self._draw(self._laid_out(text))
        style = _NOTICE_STYLES.get(mark.outcome or "", "yellow")
        if mark.approval:
            return self._draw([Text(text, style)])  # An operator must see exactly what would run.
        return self._draw(self._prose(text, style))

    def footer(self, mark: ReplyMark) -> str:
        if (summary := mark.summary) is None:
            return ""
        minutes, seconds = divmod(round(summary.seconds), 60)
        time = f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"
        count = len(summary.files) + summary.more_files
        files = f"{counted(count, 'file')} changed" if count else "no files changed"
        if 0 < count <= NAMED_FILES:
            files += f": {one_line(', '.join(summary.files))}"
        return self.quiet(f"{time} · {files} · {summary.tokens:,} tokens")

    def steps(self, steps: Sequence[Step]) -> str:
        lines: list[Text] = []
        for step in steps:
            lines += self._step(step, printable(step.text))
            self._last_step = step
        return self._draw(lines)

    def _step(self, step: Step, text: str) -> Iterator[Text]:
        match step.kind:
            case "remark":
                for line in self._laid_out(text):
                    line.stylize("italic")
                    yield line
            case "plan":
                for item in text.split("\n"):
                    sign, style = _PLAN.get(item[:3], ("", ""))
                    yield Text(f"{sign}{item[3:]}", style)
            case "command":
                yield Text.assemble(("$ ", "dim"), text)
            case "exit":
                follows_it = self._last_step == Step(kind="command", text=step.text)
                status = "ended" if step.code is None else f"exit {step.code}"
                which = "" if follows_it else f" · {one_line(text)}"
                yield Text.assemble(
                    (f"  {status}", "red" if step.code else "green"), (which, "dim")
                )
            case "file":
                yield Text.assemble(("changed ", "yellow"), one_line(text))
            case "tool":
                yield Text(one_line(text), "dim")

    def _laid_out(self, text: str) -> Iterable[Text]:
        if len(text) > MAX_MARKDOWN:
            return [Text(text)]
        return markdown.lines_of(text, self._console, self._width)

    def _prose(self, text: str, style: str) -> Iterable[Text]:
        whole = Text(text, style)
        return [whole] if len(text) > MAX_MARKDOWN else markdown.prose_of(whole, self._width)

    @property
    def _width(self) -> int:
        return self._console.width - len(self._indent)

    def _heading(self, name: tuple[str, str], rest: str) -> str:
        heading = Text.assemble(name, (printable(rest), "dim"))
        return self.gap() + self._draw([heading], indented=False)

    def _draw(self, lines: Iterable[Text], *, indented: bool = True) -> str:
        """Render lines as segments, so that Rich does not wrap or pad them, or expand tabs."""
        indent = self._indent if indented else ""
        segments = []
        for line in lines:
            segments.append(Segment(indent if line else ""))
            for part in (Text() + line).render(self._console):  # Alone, it would drop its style.
                segments.append(
                    part._replace(text=printable(part.text).replace("\n", f"\n{indent}"))
                )
            segments.append(Segment.line())
        with self._console.capture() as capture:
            self._console.print(Segments(segments), crop=False)
        return capture.get()
