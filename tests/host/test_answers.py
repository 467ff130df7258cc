"""Answers arrive whole, and nothing that the peer writes gives the operator away."""

from pathlib import Path

import pytest
import structlog.testing

from connector_codex.app_server import AgentMessage, CommandRun, TurnError, UserMessage
from connector_codex.host.conversation import effects as do
from connector_codex.host.conversation import events as on
from connector_codex.host.conversation.faults import Severity, ThreadRejection, classify
from connector_codex.host.conversation.state import Job
from connector_codex.host.redaction import Redactor, with_relative_links, without_paths
from connector_codex.stand_in.responses import message
from tests.host.test_conversation import BEGUN, Scene, ends, job
from tests.host.test_repair import exchange, refusing


async def test_every_part_of_an_answer_arrives_with_links_that_a_reader_can_use(team, model):
    await team.peer()
    alice = await team.person()

    ask = await alice.says("Work.")
    (await model.asked()).sends(
        message("Looking.", "commentary"),
        message("One.", "partial_answer"),
        message("Two."),
        message(f"See [app.py]({team.workspace}/src/app.py:3)."),
    )

    assert (await alice.outcome_of(ask)).text == "One.\n\nTwo.\n\nSee [app.py](src/app.py:3)."


def answer_to(*items, who="ada"):
    items = [UserMessage("test-0"), *items]
    scene = Scene(job("work", who=who), *BEGUN, *(on.ItemProduced("ours", item) for item in items))
    return scene(ends("ours"), on.ChangesCollected()).closed()["work"]


def says(kind, *texts):
    return [AgentMessage(text, kind) for text in texts]


@pytest.mark.parametrize(
    ("items", "answer"),
    [
        (says("commentary", "A", "B"), "A\n\nB"),
        (says("unlabelled", "A", "B"), "A\n\nB"),
        ([*says("unlabelled", "A"), CommandRun("ls"), *says("unlabelled", "B")], "B"),
        ([*says("unlabelled", "A"), CommandRun("ls")], "A"),
        ([*says("partial", "A"), UserMessage("other"), *says("answer", "B")], "A\n\nB"),
        (says("answer", "A", "A", "NO_REPLY"), "A"),
        (says("answer", "Nothing to add.\n\nNO_REPLY"), "Nothing to add."),
        (says("answer", "No reply."), "No reply."),
        (says("answer", "Bots say NO_REPLY."), "Bots say NO_REPLY."),
    ],
)
def test_what_a_turn_says_makes_one_answer(items, answer):
    assert answer_to(*items) == answer


@pytest.mark.parametrize("kind", ["commentary", "aside", "unlabelled"])
@pytest.mark.parametrize("interest", [None, "live"])
def test_the_reply_to_a_steer_goes_ahead_or_else_into_the_answer(kind, interest):
    steer = job("steer").request
    steer = Job(steer.but(asker=steer.asker.but(interest=interest)))
    items = [UserMessage("test-0"), *says(kind, "Before."), CommandRun("ls"), UserMessage("test-1")]
    items += [*says(kind, "Reply."), CommandRun("ls"), *says(kind, "After."), CommandRun("ls")]
    items += says("answer", "Done.")

    scene = Scene(job("work"), *BEGUN, steer, *(on.ItemProduced("ours", item) for item in items))
    ahead = [effect.text for effect in scene.all(do.SendEarlyReply)]
    answer = scene(ends("ours"), on.ChangesCollected()).closed()["steer"]

    assert (ahead, answer) == (([], "Reply.\n\nDone.") if interest else (["Reply."], "Done."))


@pytest.mark.parametrize(
    "text",
    ["NO_REPLY.", " no_reply\n", "**NO_REPLY**", "`NO_REPLY`", r"NO\_REPLY", "```\nNO_REPLY\n```"],
)
def test_silence_is_understood_as_models_write_it(text):
    assert answer_to(*says("answer", text), who="bot") == do.CloseSilently


@pytest.mark.parametrize(
    ("code", "status", "words", "kind"),
    [
        (
            "other",
            None,
            "prompt is too long: 210000 tokens > 200000 maximum",
            ThreadRejection.TOO_LONG,
        ),
        (
            "other",
            None,
            "This model's maximum context length is 4096 tokens",
            ThreadRejection.TOO_LONG,
        ),
        (
            "other",
            None,
            "Incomplete response returned, reason: content_filter",
            ThreadRejection.CONTENT,
        ),
        ("other", None, "Your credit balance is too low", Severity.ACCOUNT),
        ("other", None, "API key not valid. Please pass a valid API key.", Severity.ACCOUNT),
        ("other", None, "stream disconnected before completion: reset", Severity.PASSING),
        ("other", None, '{"detail": "no"}', ThreadRejection.UNEXPLAINED),
        ("other", None, '{"detail": "no workspace routing"}', ThreadRejection.UNEXPLAINED),
        ("other", None, "workspace routing discovery failed", Severity.ACCOUNT),
        ("other", None, "workspace routing discovery unauthorized (401)", Severity.ACCOUNT),
        ("other", None, "duplicate workspace in routing discovery", Severity.ACCOUNT),
        ("other", None, "Fatal error: something inside Codex", Severity.PASSING),
        ("httpConnectionFailed", 422, "no, url: http://image.test/v1", ThreadRejection.UNEXPLAINED),
        ("httpConnectionFailed", 502, "the image server is down", Severity.PASSING),
        ("httpConnectionFailed", 429, "too many tokens this minute", Severity.PASSING),
        ("bioPolicy", None, "", ThreadRejection.CONTENT),
        ("sessionBudgetExceeded", None, "", Severity.PERMANENT),
    ],
)
def test_a_fault_is_known_in_any_providers_words(code, status, words, kind):
    fault = classify(TurnError(words, code, status))

    assert kind is (fault.rejection or fault.severity)


async def test_a_key_that_the_provider_quotes_reaches_neither_the_mesh_nor_the_log(team, model):
    options = ('model_providers.scripted.experimental_bearer_token="tusk-walrus"',)
    await team.peer(options=options)
    alice = await team.person()
    model.script = refusing((403, {"message": "The narwhal may not use tusk-walrus."}), bool)

    with structlog.testing.capture_logs() as logs:
        notice = await exchange(alice, "Work.")

    assert notice.text.startswith("Codex could not answer: the model provider forbade")
    assert ("narwhal" in notice.text, "walrus" in notice.text) == (False, False)
    assert ("narwhal" in str(logs), "walrus" in str(logs)) == (True, False)


async def test_no_path_of_the_operators_is_in_a_note_on_progress(team, model):
    await team.peer()
    alice = await team.person()
    await alice.says("Work.")

    (await model.asked()).runs(f"sleep 1011 {team.workspace}/a || sleep 1011")
    status = ""
    while "running" not in status:
        status = await alice.has_steered()

    assert ("./a" in status, str(team.folder) in status) == (True, False)


async def test_status_shows_the_fullest_limit_and_model_lists_only_what_applies(team, model):
    await team.peer()
    alice = await team.person()
    ask = await alice.says("Work.")
    (request := await model.asked()).says("Done.")
    for name, percent, minutes in ("primary", 12, 300), ("secondary", 99, 10080):
        request.response.headers[f"x-codex-{name}-used-percent"] = str(percent)
        request.response.headers[f"x-codex-{name}-window-minutes"] = str(minutes)
    await alice.outcome_of(ask)
    ask = await alice.says("More.")
    (request := await model.asked()).says("Done.")
    request.response.headers["x-other-primary-used-percent"] = "3"
    await alice.outcome_of(ask)

    assert "99% used of the 7-day limit" in await alice.has_steered()
    assert "lists" not in (await exchange(alice, "/model")).text


def test_what_the_peer_writes_is_veiled_but_a_diff_is_not():
    redactor = Redactor(lambda: {"tusk-walrus", "true"}, {Path("/home/op"): "~"})
    diff = "````diff\n+/home/op\n ```\n+https://a:b@host\n````"

    text = redactor.for_the_mesh(f"/home/op/x is true at https://a:b@host tusk-walrus\n{diff}")

    assert text == f"~/x is true at https://[hidden]@host [hidden]\n{diff}"
    assert without_paths("Gone: /srv/x/y. Send /new.") == "Gone: [hidden]. Send /new."
    assert "walrus" not in redactor.for_the_log("Bearer a-walrus-1 sk-walrus http://h?k=walrus")


@pytest.mark.parametrize(
    ("link", "shown"),
    [
        ("[a](</my project/a b.py>)", "[a](<a b.py>)"),
        ("[/my project/a](file:///my%20project/a)", "[a](a)"),
        ("[a](/my project2/a)", "[a](/my project2/a)"),
    ],
)
def test_links_to_the_workspace_become_relative(link, shown):
    assert with_relative_links(link, Path("/my project")) == shown
