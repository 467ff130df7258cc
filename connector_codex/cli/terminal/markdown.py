"""Markdown as lines for a terminal, from which what was written can be copied.

Rich's own pads each line, breaks long commands, and takes `__init__.py` for bold type. Here only
prose is wrapped. A long line of code is left to the terminal, which copies it as one.
"""

import re
from collections.abc import Iterator, Sequence

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode as Node
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.syntax import Syntax
from rich.table import Column, Table
from rich.text import Text

MAX_HIGHLIGHTED = 8_000
"""The most characters of code that are highlighted. Some of Pygments' lexers are very slow."""
MAX_DEPTH = 16
"""The deepest nesting that is laid out. The parser drops blocks that are much deeper."""
MIN_COLUMN = 6
"""The least width of a table's column, with its padding. Rich drops a narrower one."""

# Each rule that is left out would swallow characters of a path, a pattern or a type.
_PARSER = (
    MarkdownIt(options_update={"html": False})
    .enable("table")
    .disable(["autolink", "entity", "escape", "image", "lheading", "reference"])
)
_CODE = "cyan"
_DIFF = (
    (("diff ", "index ", "+++ ", "--- "), "bold"),
    (("@@",), "cyan"),
    (("+",), "green"),
    (("-",), "red"),
)


def lines_of(markdown: str, console: Console, width: int) -> Iterator[Text]:
    tokens = _PARSER.parse(markdown)
    if any(each.level > MAX_DEPTH for token in tokens for each in (token, *(token.children or ()))):
        return iter([Text(markdown)])
    return _blocks(Node(tokens).children, console, width)


def prose_of(text: Text, width: int) -> Iterator[Text]:
    """Wrap plain text. A line with a run of spaces is laid out already, and stays whole."""
    for line in text.split(allow_blank=True):
        yield from [line] if "  " in line.plain else _wrapped(line, width, _quoted_in(line))


def _blocks(
    nodes: Sequence[Node], console: Console, width: int, *, spaced: bool = True
) -> Iterator[Text]:
    for place, node in enumerate(nodes):
        if place and spaced:
            yield Text()
        yield from _block(node, console, width)


def _block(node: Node, console: Console, width: int) -> Iterator[Text]:
    match node.type:
        case "fence" | "code_block":
            yield from _code(node.content.removesuffix("\n"), node.info.partition(" ")[0])
        case "bullet_list" | "ordered_list":
            for item in node.children:
                marker = f"{item.info}{item.markup} " if item.info else "• "
                lines = _blocks(item.children, console, width - len(marker), spaced=False)
                yield Text(marker) + next(lines, Text())
                yield from (Text(" " * len(marker)) + line for line in lines)
        case "blockquote":
            yield from (Text("> ") + line for line in _blocks(node.children, console, width - 2))
        case "table":
            yield from _table(node, console, width)
        case "hr":
            yield Text("───", "dim")
        case _:
            for line in _inline(node, "bold" if node.type == "heading" else "").split():
                yield from _wrapped(line, width, _code_in(line))


def _code(source: str, language: str) -> Iterator[Text]:
    if language in ("diff", "patch") or source.startswith("diff --git"):
        for line in source.split("\n"):
            style = next((style for starts, style in _DIFF if line.startswith(starts)), "")
            yield Text.assemble((line, style))
    elif language and len(source) <= MAX_HIGHLIGHTED:
        # In the terminal's own colours, which suit a light background too.
        yield from Syntax("", language, theme="ansi_dark", tab_size=0).highlight(source).split()
    else:
        yield from map(Text, source.split("\n"))


def _table(node: Node, console: Console, width: int) -> Iterator[Text]:
    parsed = (row for part in node.children for row in part.children)
    heading, *rows = [[_inline(cell) for cell in row.children] for row in parsed]
    if len(heading) * MIN_COLUMN > width:
        yield from map(Text(" | ").join, (heading, *rows))
        return
    table = Table(*(Column(cell, overflow="fold") for cell in heading), box=box.SIMPLE_HEAD)
    table.show_edge = table.pad_edge = False
    for row in rows:
        table.add_row(*row)
    for line in console.render_lines(table, console.options.update_width(width), pad=False):
        yield Text.assemble(*((segment.text, segment.style or "") for segment in line))


def _inline(parent: Node, style: str = "") -> Text:
    text = Text()
    for node in parent.children:
        match node.type:
            case "text":
                text.append(node.content)
            case "softbreak" | "hardbreak":
                text.append("\n")
            case "code_inline":
                text.append(node.content, _CODE)
            case "link":
                text.append(_inline(node)).append(f" ({node.attrs['href']})")
            case "strong" if node.markup == "**" and _is_whole_words(node):
                text.append(_inline(node, "bold"))
            case "strong" | "em":  # As likely a name, a glob or a product as an emphasis.
                text.append(node.markup).append(_inline(node)).append(node.markup)
            case _:
                text.append(_inline(node))
    if style:
        text.stylize(style)
    return text


def _is_whole_words(node: Node) -> bool:
    before, inside, after = (
        each.content if each and each.type == "text" else " "
        for each in (node.previous_sibling, node.children[0], node.next_sibling)
    )
    return not re.search(r"[\w/]", before[-1:] + after[:1]) and not inside.startswith("/")


def _code_in(line: Text) -> list[slice]:
    return [slice(span.start, span.end) for span in line.spans if span.style == _CODE]


def _quoted_in(line: Text) -> list[slice]:
    return [slice(*found.span()) for found in re.finditer("`[^`]*`", line.plain)]


def _wrapped(line: Text, width: int, code: Sequence[slice]) -> Iterator[Text]:
    """Break a line at spaces, but never at those inside a span of code."""
    characters = list(line.plain)
    for span in code:
        characters[span] = line.plain[span].replace(" ", "_")
    breaks, used = [], 0
    for word in re.finditer(r"\S+\s*", "".join(characters)):
        if used and used + cell_len(word[0].rstrip()) > width:
            breaks.append(word.start())
            used = 0
        used += cell_len(word[0])
    for piece in line.divide(breaks):
        piece.rstrip()
        yield piece
