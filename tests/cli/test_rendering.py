"""What a terminal is sent, and what can be copied from it."""

import io
import re

import pytest

from connector_codex.cli.terminal.renderer import Renderer
from connector_codex.protocol import ReplyMark, Step, Summary

ANSWER = ReplyMark(type="answer", outcome="completed")
LONG = "pytest " + " ".join(f"--deselect tests/test_{n}.py" for n in range(9))


class Tty(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def painter(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    return Renderer(Tty())


def plain(drawn):
    return re.sub(r"\x1b\[[0-9;]*m", "", drawn)


@pytest.mark.parametrize(
    "text",
    [
        "See __init__.py and _a_.py",
        "rm a/*.py b/*.py",
        "src/**/a and lib/**/b",
        "f(*args, **kwargs); 2**3 + 4**5",
        r"C:\_x\*.txt and \.py$",
        "Ignore **/build/** too",
        "List<T> &amp; ~~a~~ <a@b.example>",
        "[name]: value",
        "3. third\n4. fourth",
    ],
)
def test_text_that_only_looks_like_markdown_keeps_every_character(painter, text):
    assert plain(painter.body(text, ANSWER)) == f"{text}\n"


@pytest.mark.parametrize(
    "form", ["```sh\n{}\n```", "    {}", "Run `{}` now", "- Run\n  ```\n  {}\n  ```"]
)
def test_a_long_command_stays_on_one_line_with_nothing_after_it(painter, form):
    lines = plain(painter.body(form.format(LONG), ANSWER)).splitlines()
    assert LONG in [line.lstrip() for line in lines]


def test_prose_is_wrapped_and_code_keeps_its_tabs(painter):
    *prose, _, _, recipe = plain(
        painter.body(f"{'word ' * 20}\n```make\na:\n\tb\n```", ANSWER)
    ).splitlines()
    assert [len(line) for line in prose] == [39, 39, 19]
    assert recipe == "\tb"


def test_the_diff_of_a_command_is_coloured_and_other_notices_are_exact(painter):
    diff = "```diff\n-old\n+new\n```"
    shown = painter.body(diff, ReplyMark(type="notice", outcome="completed"))
    assert shown == "\x1b[31m-old\x1b[0m\n\x1b[32m+new\x1b[0m\n"
    assert plain(painter.body(diff, ReplyMark(type="notice"))) == f"{diff}\n"


@pytest.mark.parametrize(
    "text",
    ["> " * 30 + "x", "*x " * 2000 + "x* " * 2000, f"{'|x' * 30}\n{'|-' * 30}\n{'|x' * 30}"],
    ids=["quotes", "emphasis", "table"],
)
def test_what_is_too_deep_or_wide_to_lay_out_is_still_shown(painter, text):
    assert painter.body(text, ANSWER).count("x") == text.count("x")


def test_a_huge_text_is_shown_whole_without_being_parsed(painter):
    text = "**a** [" * 90_000
    assert painter.body(text, ANSWER) == f"{text}\n"


def test_an_exit_status_names_its_command_unless_it_follows_it(painter):
    steps = [
        Step(kind="command", text=LONG),
        Step(kind="command", text="make\x1b]0;x"),
        Step(kind="exit", text="make\x1b]0;x", code=2),
        Step(kind="exit", text=LONG, code=0),
    ]
    lines = plain(painter.steps(steps)).splitlines()
    assert lines == [f"$ {LONG}", "$ make�]0;x", "  exit 2", f"  exit 0 · {LONG}"]


def test_the_footer_counts_files_that_it_does_not_name(painter):
    summary = Summary(seconds=61.4, tokens=1200, files=("a", "b"), more_files=5)
    footer = painter.footer(ReplyMark(type="answer", summary=summary))
    assert plain(footer) == "1m 01s · 7 files changed · 1,200 tokens\n"


def test_the_prose_of_notices_and_remarks_is_broken_between_words(painter):
    text = f"{'thirteen-long ' * 4}run `{LONG}` now\n{LONG}  |  a table"
    lines = ["thirteen-long thirteen-long", "thirteen-long thirteen-long run", f"`{LONG}`", "now"]
    lines.append(f"{LONG}  |  a table")
    assert (
        plain(painter.body(text, ReplyMark(type="notice", outcome="failed"))).splitlines() == lines
    )
    assert plain(painter.remark(text, "red")).splitlines() == [*lines, ""]


def test_a_command_that_awaits_approval_gains_no_line_break(painter):
    text = f"Codex wants to run:\n{LONG}\n/approve 1A or /deny 1A."
    assert plain(painter.body(text, ReplyMark(type="notice", approval="1A"))) == f"{text}\n"
