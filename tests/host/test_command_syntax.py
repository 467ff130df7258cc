"""Which texts are slash commands, and what their arguments parse to."""

import pytest

from connector_codex import commands
from connector_codex.commands import UsageError, parse_command, split_command


def parsed(text):
    command, argument = split_command(text, "Code Bot")
    return command and parse_command(command, argument)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  /STOP\r\n", commands.Cancel()),
        ("/cancel please", commands.Cancel()),
        ("/stop now!", commands.Cancel()),
        ("/stop!!", commands.Cancel()),
        ("/cancel, that is wrong.\nSorry.", commands.Cancel()),
        ("/cancel the miner", commands.Cancel()),
        ("/stop it, that is not mine", commands.Cancel()),
        ("/cancel mine and everyone else's", commands.Cancel()),
        ("/cancel mine", commands.Cancel(only_mine=True)),
        ("/cancel only MINE, please", commands.Cancel(only_mine=True)),
        ("@code BOT: /Status", commands.AskStatus()),
        ("/approve ab12", commands.Approve("AB12")),
        ("/model GPT-5.5", commands.ChooseModel("GPT-5.5")),
        ("/effort", commands.ChooseEffort()),
        ("/commit Stop it\n\nFor good.", commands.CommitWork(None, "Stop it\n\nFor good.")),
        ("/commit --branch=x 'Fix it'", commands.CommitWork("x", "Fix it")),
        ("/commit --branch 'x'y Fix", commands.CommitWork("'x'y", "Fix")),
        ("/commit .gitignore too", commands.CommitWork(None, ".gitignore too")),
        ("/commit -- --branch x 'y'", commands.CommitWork(None, "--branch x 'y'")),
        ("/pr", commands.OpenPullRequest()),
        ("/pr 'Fix it'", commands.OpenPullRequest("Fix it")),
        ("/get --patch", commands.Get()),
        ("/get 'my report.pdf'", commands.Get("my report.pdf")),
        ("/list login", commands.ListConversations("login")),
        ("/commit - Fix it", commands.CommitWork(None, "- Fix it")),
        ("/diff .", commands.Diff(path=".")),
        ("/diff --stat it's.py", commands.Diff(stat=True, path="it's.py")),
        ("/diff 'a b' --stat", commands.Diff(stat=True, path="a b")),
    ],
)
def test_a_command_is_parsed_with_its_arguments(text, expected):
    assert parsed(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "/new other topic",
        "/new?",
        "/sync main",
        "/pr --draft",
        "/pr Two\nlines",
        "/pr? What is that?",
        "/diff a b",
        "/diff --cached",
        "/model is wrong",
        "/model.",
        "/effort very high",
        "/get",
        "/get a b",
        "/get --patch a",
        "/list the files",
        "/commit -m Fix",
        "/commit? What is that?",
        "/commit. Is that a command",
        "/commit...",
        "/commit -am Fix",
        "/commit --branch",
        '/new --from ""',
        "/approve",
        "/deny AB12 too risky",
        "/help me",
    ],
)
def test_a_bad_argument_is_refused_with_the_usage(text):
    with pytest.raises(UsageError, match="as text") as refusal:
        parsed(text)
    assert split_command(text, "")[0].usage() in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        "/tmp is full",
        "/new/file.py is missing",
        "/diff.txt is empty",
        "/stop-words.txt",
        "/committee",
        "@bob /cancel",
        "please /stop",
        '"/new other topic',
    ],
)
def test_other_text_is_for_the_model(text):
    assert parsed(text) is None
