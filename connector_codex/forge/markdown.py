"""A forge's Markdown: what a reader sees of a comment, and text that sets nothing off.

A reviewer vouches only for what they can see, yet a comment that they paste or quote can hold
more. So `visible` renders a comment as a forge would, and keeps the text of the result.

A forge acts on what is posted to it: `@name` notifies someone, `fixes #1` closes an issue, a line
that begins with a slash commands a bot, and an image's address is fetched. `inert` stops all that.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator
from functools import cache
from html.parser import HTMLParser
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

MAX_READ = 65_536
"""The most characters of a comment that are read, which is all that GitHub allows."""
MAX_ADDRESS = 300
MAX_DEPTH = 100

_JOINER = "\u2060"
"""Has no width, and breaks no line. A forge's patterns do not match across it."""

_BLANK_LETTERS = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\ufff0-\ufff8\U000e0000-\U000e0fff]"
)
"""The characters that show nothing, although Unicode does not class them as controls."""
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?)")
_HTML_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)|<[!?][^>]*>?", re.DOTALL)
_FOOTNOTE = re.compile(r"^ {0,3}(\[\^[^\]\s]{1,999}\]):.*(?:\n(?: {2,}|\t).*)*", re.MULTILINE)
_HIDING_FORMULA = re.compile(r"\$(?=[^$]*?\\(?:[hv]?phantom|(?:text)?color)\b)[^$]*+\$")
_UNSEEN = {"script", "style", "template", "noscript", "svg", "math", "video", "audio", "iframe"}
_BLOCKS = {"p", "div", "tr", "ul", "ol", "summary", "table", *(f"h{n}" for n in range(1, 7))}
_VOID = {"br", "hr", "img", "input", "source", "wbr", "col", "meta", "link"}

_CODE_SPAN = re.compile(r"(?<![`\\])(`+)(?!`)[^\n|]*?(?<!`)\1(?!`)")
_LIVE = re.compile(
    r"@(?=\w)|^[ \t]*/(?=\w)|!(?=\[)|&(?=#|commat;)|<(?=[A-Za-z/!?])"
    r"|\b[cfr](?=(?:lose[sd]?|ix(?:e[sd])?|esolve[sd]?|eopen(?:s|ed)?)\b[\s:*_]{0,20}"
    r"(?:[\w./-]{0,200}[#!]\d|GH-\d|<?https?://|\[))",
    re.IGNORECASE | re.MULTILINE,
)


def plain(text: str) -> str:
    """Return text without terminal codes, and without the characters that show nothing."""
    text = _BLANK_LETTERS.sub("", _TERMINAL_CODE.sub("", text))
    hidden = ("Cc", "Cf", "Co", "Cs")
    return "".join(c for c in text if c in "\n\t" or unicodedata.category(c) not in hidden)


def visible(markdown: str) -> str:
    """Return what a reader of the comment sees, with its code, quotations and links marked."""
    return re.sub(r"\n{3,}", "\n\n", plain("".join(_read(markdown).text))).strip()


def mentions(markdown: str, names: Collection[str]) -> bool:
    """Whether the author's own visible words, outside code and quotations, mention a name."""
    pattern = rf"(?<![\w/@.-])@(?:{'|'.join(map(re.escape, names))})(?![\w/@-]|\.\w)"
    return bool(re.search(pattern, "".join(_read(markdown).prose), re.IGNORECASE))


def inert(markdown: str) -> str:
    """Return Markdown that reads the same, but that a forge only shows. Its code is unchanged."""
    lines = plain(markdown).split("\n")
    pieces, done = [], 0
    for token in _parser(html=False).parse("\n".join(lines)):
        if token.type == "fence" and token.map:
            start, end = token.map
            pieces += ["".join(_disarmed("\n".join(lines[done:start])))] if start > done else []
            pieces += lines[start:end]
            is_closed = end - start > 1 and lines[end - 1].strip().startswith(token.markup)
            if not (is_closed or token.level):  # It would take in whatever is added after it.
                pieces.append(token.markup)
            done = end
    return "\n".join([*pieces, "".join(_disarmed("\n".join(lines[done:])))]).strip("\n")


def as_code(text: str) -> str:
    """Return one line of anyone's text as a code span, in which nothing is markup."""
    text = " ".join(plain(text).replace("`", "'").split())
    return f"`{text or ' '}`"


def _disarmed(prose: str) -> Iterator[str]:
    done = 0
    for span in _CODE_SPAN.finditer(prose):
        yield _LIVE.sub(rf"\g<0>{_JOINER}", prose[done : span.start()])
        yield span[0]
        done = span.end()
    yield _LIVE.sub(rf"\g<0>{_JOINER}", prose[done:])


@cache
def _parser(*, html: bool) -> "MarkdownIt":
    from markdown_it import MarkdownIt  # It is slow to load, so a start does not wait for it.

    return MarkdownIt("commonmark", {"html": html}).enable("table")


def _read(markdown: str) -> "_Reader":
    markdown = markdown[:MAX_READ].replace("\r\n", "\n")
    cited = {*re.findall(r"\[\^[^\]\[\s]+\](?!:)", markdown)}
    markdown = _FOOTNOTE.sub(lambda note: note[0] if note[1] in cited else "", markdown)
    reader = _Reader()
    reader.feed(_HTML_COMMENT.sub("", _parser(html=True).render(markdown)))
    reader.close()
    return reader


class _Reader(HTMLParser):
    """Collects the text of a rendered comment. Attributes are dropped, but for a link's address."""

    def __init__(self) -> None:
        super().__init__()
        self.text: list[str] = []
        self.prose: list[str] = []
        """The part of `text` that is neither code nor quotation."""
        self._open: list[tuple[str, bool]] = []
        """The elements that we are inside, and whether each one's content is seen."""
        self._link = 0, ""
        """Where in `text` the open link began, and its address."""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        named = dict(attrs)
        is_seen = self._is_seen
        if tag == "summary" and self._open and self._open[-1][0] == "details":
            is_seen = len(self._open) == 1 or self._open[-2][1]
        if tag in _UNSEEN or "hidden" in named or (tag == "details" and "open" not in named):
            is_seen = False
        if is_seen:
            self._begin(tag, named)
        if len(self._open) >= MAX_DEPTH:
            self._open = [("", False)]  # The rest is not read.
        elif tag not in _VOID:
            self._open.append((tag, is_seen))

    def handle_endtag(self, tag: str) -> None:
        if self._is_inside(tag):
            was_seen = self._is_seen
            while self._open.pop()[0] != tag:
                pass
            if was_seen:
                self._end(tag)

    def handle_data(self, data: str) -> None:
        if not self._is_seen:
            return
        if not self._is_inside("code", "pre"):
            data = _HIDING_FORMULA.sub("", data)
        is_quoted = self._is_inside("blockquote")
        self.text.append(data.replace("\n", "\n> ") if is_quoted else data)
        self.prose.append(" " if is_quoted or self._is_inside("code", "pre") else data)

    @property
    def _is_seen(self) -> bool:
        return not self._open or self._open[-1][1]

    def _is_inside(self, *tags: str) -> bool:
        return any(tag in tags for tag, _ in self._open)

    def _begin(self, tag: str, named: dict[str, str | None]) -> None:
        if tag == "a":
            self._link = len(self.text), named.get("href") or ""
        elif tag == "code" and self._is_inside("pre"):
            is_a_suggestion = named.get("class") == "language-suggestion"
            self.text.append("```suggestion\n" if is_a_suggestion else "```\n")
        else:
            marks = {"code": "`", "li": "- ", "td": "| ", "th": "| ", "br": "\n", "img": "[image]"}
            self.text.append(marks.get(tag, ""))
            self.prose.append("\n" if tag == "br" else "")

    def _end(self, tag: str) -> None:
        start, address = self._link
        if tag == "a":
            label = plain("".join(self.text[start:])).strip()
            is_an_address = re.fullmatch(r"https?://[!-~]+", address) and len(address) < MAX_ADDRESS
            if label and label != address and is_an_address:
                self.text.append(f" ({address})")
        elif tag == "code":
            self.text.append("```" if self._is_inside("pre") else "`")
        elif tag in _BLOCKS:
            self.text.append("\n")
            self.prose.append("\n")
