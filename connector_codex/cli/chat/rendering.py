"""How a chat's messages look. Nothing that a sender writes reaches Rich as markup."""

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.markdown import CodeBlock, Markdown, TableElement
from rich.padding import Padding
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from connector_codex.cli.chat.questions import mark_of
from connector_codex.cli.text import one_line, printable
from mesh import Channel, Delivery

# Rich drops HTML, and with it the `<T>` of `List<T>`.
_PARSER = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"])
_NOTICE_STYLES = {"completed": "", "failed": "red"}


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # In the terminal's own colours, which suit a light background too, and with no frame.
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Table(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            for column in table.columns:
                column.overflow = "fold"  # Rich would cut a long path short.
            yield table


class ChatMarkdown(Markdown):
    """Markdown that keeps its line breaks, and shows each link's address."""

    elements = Markdown.elements | {"fence": _Code, "code_block": _Code, "table_open": _Table}

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = _PARSER.parse(text)
        for block in self.parsed:
            for token in block.children or ():
                if token.type == "softbreak":
                    token.type = "hardbreak"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # Only after parsing, which turns an entity such as `&#x202e;` into its character.
        for segment in super().__rich_console__(console, options):
            assert isinstance(segment, Segment)
            yield segment._replace(text=printable(segment.text))


def received(delivery: Delivery) -> RenderableType:
    message, mark = delivery.message, mark_of(delivery.message)
    name = one_line(message.sender.name) or delivery.sender
    if mark.type == "progress":
        return Text(f"  {name} · {one_line(message.text)}\n", style="dim")
    place = f" in #{delivery.address.name}" if isinstance(delivery.address, Channel) else ""
    heading = Text.assemble((name, "bold magenta"), (printable(place), "dim"))
    if mark.type == "notice":
        # Not Markdown: an operator must see exactly the command that they are asked to approve.
        style = _NOTICE_STYLES.get(mark.outcome or "", "yellow")
        return _entry(heading, Text(printable(message.text), style=style))
    return _entry(heading, ChatMarkdown(message.text or "(a message with no text)"))


def typed(name: str, target: str, line: str) -> RenderableType:
    heading = Text.assemble((one_line(name), "bold cyan"), (f" to {one_line(target)}", "dim"))
    return _entry(heading, Text(printable(line)))


def remark(text: str, style: str) -> RenderableType:
    return Padding(Text(printable(text), style=style), (0, 0, 1, 2))


def _entry(heading: Text, body: RenderableType) -> RenderableType:
    # The indent keeps a body from passing for somebody else's heading.
    return Group(heading, Padding(body, (0, 0, 1, 2)))
