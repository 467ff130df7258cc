import pytest

REVIEWER = """\
---
name: Rita
role: review
description: "Reads diffs: closely"
tags: [careful]
subscribe: [general, team.api, no]
allowSubscribe: [general, no, "team.>"]
allowPublish:
  - general
quiet: [general]
muted: [team.ops]
model: 5.10
variant: high
launchOptions:
  model_verbosity: low
agent: codex-app-server
floor: 3
nested: {dropped: true}
---

You review.

---
Be brief.
"""


@pytest.fixture
def agent_file(user):
    def write(text):
        path = user.home / "rita.md"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return write


@pytest.mark.parametrize(
    "saved",
    [
        REVIEWER,
        "\ufeff" + REVIEWER.replace("\n", "\r\n"),
        "\n" + REVIEWER.replace("---", "--- ", 2),
    ],
    ids=["clean", "bom-and-crlf", "loose-fences"],
)
def test_an_agent_file_gives_card_channels_model_and_instructions(join, agent_file, saved):
    path = agent_file(saved)
    settings = join("--agent-file", path)
    member, codex = settings.member, settings.codex

    assert (member.name, member.role, member.tags) == ("Rita", "review", ("careful",))
    assert (member.description, member.meta) == ("Reads diffs: closely", {"floor": "3"})
    assert member.channels == ("general", "team.api", "no")
    assert (member.may_read, member.may_post) == (("general", "no", "team.>"), ("general",))
    assert (settings.quiet, settings.muted) == ({"general"}, {"team.ops"})
    assert (codex.model, codex.effort, codex.options) == ("5.10", "high", ("model_verbosity=low",))
    assert settings.persona == "You review.\n\n---\nBe brief."
    assert path in codex.trusted


def test_flags_beat_variables_which_beat_the_file(join, agent_file):
    settings = join(
        *("--agent-file", agent_file(REVIEWER), "--name", "flag", "--opt", "model_verbosity=high"),
        COTAL_NAME="variable",
        COTAL_ROLE="variable",
        COTAL_SUBSCRIBE="",
    )
    member = settings.member
    assert (member.name, member.role, member.channels) == ("flag", "variable", ())
    assert settings.codex.options[-1] == "model_verbosity=high"


def test_under_the_launcher_the_model_is_not_read_again_from_the_file(join, agent_file):
    settings = join(COTAL_AGENT_FILE=agent_file(REVIEWER))
    assert settings.member.name == "Rita"
    assert (settings.codex.model, settings.codex.effort, settings.codex.options) == (None, None, ())


def test_a_file_that_lists_no_channel_to_post_on_allows_none(join, agent_file):
    path = agent_file("---\nname: a\nsubscribe: [general]\nallowPublish:\n---\n")
    assert join("--agent-file", path).member.may_post == ()


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("Just instructions.", "between two `---` lines"),
        ("---\nname: a\n", "between two `---` lines"),
        ("---\n- a\n---\n", "`key: value`"),
        ("---\nrole: a\n---\n", "needs a `name`"),
        ("---\nname: a\nrole: b: c\n---\n", "line 3 is not valid YAML"),
        ("---\nname: a\x00\n---\n", "not valid YAML"),
        ("---\nname: [a]\n---\n", "`name` must be text"),
        ("---\nname: a\nsubscribe: general\n---\n", "`subscribe` must be a list"),
        ("---\nname: a\nchannels: [general]\n---\n", "use `subscribe`"),
        ("---\nname: a\nlaunchOptions: {a: [b]}\n---\n", "`launchOptions` must map"),
        ("---\nname: a\nkind: robot\n---\n", "`agent` or `endpoint`"),
        ("---\nname: a\nsubscribe: [a]\nquiet: [a]\nmuted: [a]\n---\n", "both quiet and muted"),
        ("---\nname: a\nsubscribe: [a.*]\nmuted: [a.*]\n---\n", "wildcard"),
        ("---\nname: a\nquiet: [a]\n---\n", "not readable"),
        (REVIEWER.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_agent_file_is_refused_with_its_cause(refusal, agent_file, saved, cause):
    assert cause in refusal("--agent-file", agent_file(saved))
