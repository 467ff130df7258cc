import json
import signal

import psutil
import pytest

from connector_codex.cli.terminal.answer import AnswerPrinter
from connector_codex.client.ask import AskResult
from connector_codex.client.schema import OutputSchema
from connector_codex.errors import SetupError
from connector_codex.protocol import OPTIONS_FIELD, ReplyMark, RequestOptions, Step, Summary
from tests.cli.teammate import admitted, teammate, thread_of
from tests.support.pictures import png
from tests.support.waiting import suspend


@pytest.fixture
async def codex(space):
    async with teammate(space, "codex", role="review", meta={OPTIONS_FIELD: "1"}) as codex:
        yield codex


@pytest.fixture
async def flags(space):
    return await admitted(space)


def conversation_of(request):
    return RequestOptions.of(request.message).conversation


async def test_a_split_answer_is_joined_and_only_it_reaches_stdout(user, any_space):
    flags = await admitted(any_space)
    async with teammate(any_space, "codex") as codex, user.starts("ask", *flags, "a", "b") as ask:
        request = await codex.hears()
        await codex.replies(request, "Running tests", "progress", outcome=None)
        await codex.replies(request, "first ha", outcome=None)
        await codex.replies(request, "lf")
        result = await ask.ends()

    assert request.message.text == "a b"
    assert (result.code, result.out, result.err) == (0, "first half\n", "Running tests\n")


@pytest.mark.parametrize(("outcome", "code"), [("failed", 5), ("refused", 2), ("cancelled", 2)])
async def test_the_exit_code_tells_the_outcome(user, codex, flags, outcome, code):
    async with user.starts("ask", *flags, "hi") as ask:
        await codex.replies(await codex.hears(), "Why not", "notice", outcome)
        result = await ask.ends()
    assert (result.code, result.out, result.err) == (code, "", "Why not\n")


async def test_only_the_one_asked_can_answer_and_only_this_question(user, space, codex, flags):
    async with teammate(space, "mallory") as mallory, user.starts("ask", *flags, "hi") as ask:
        request = await codex.hears()
        await mallory.replies(request, "forged")
        await mallory.writes_back(request, "unmarked")
        await codex.writes_back(request, "another thread", context_id="other")
        late = {"x-codex": {"type": "answer", "covers": ["earlier"], "outcome": "completed"}}
        await codex.writes_back(request, "an earlier answer", extra=late)
        await codex.replies(request, "real")
        assert (await ask.ends()).out == "real\n"


@pytest.mark.parametrize("threaded", [True, False])
async def test_an_agent_that_marks_nothing_is_understood(user, codex, flags, threaded):
    async with user.starts("ask", *flags, "hi") as ask:
        request = await codex.hears()
        await codex.writes_back(request, "hello", **(thread_of(request) if threaded else {}))
        assert (await ask.ends()).out == "hello\n"


async def test_stdin_goes_to_a_role_and_json_is_exact(user, space, codex, flags):
    text = "\x1b[2J\x9b1m\r\n"
    async with (
        teammate(space, "mallory") as mallory,
        user.starts("ask", *flags, "--to", "role:review", "--json", piped=True) as ask,
    ):
        await ask.types("\ufeffone\r\ntwo")
        await ask.process.stdin.aclose()
        request = await codex.takes()
        await mallory.replies(request, "holds no role")
        await codex.replies(request, text)
        result = await ask.ends()

    assert request.message.text == "one\ntwo"
    assert result.out.rstrip("\n").isprintable()
    assert json.loads(result.out) == {
        "outcome": "completed",
        "branch": None,
        "pull_request": None,
        "nothing_to_commit": False,
        "attachments": [],
        "text": text,
        "notices": [],
        "from": codex.client.principal,
        "conversation": None,
        "usage": None,
        "files": None,
    }


async def test_replies_cannot_drive_the_terminal(user, codex, flags):
    async with user.starts("ask", *flags, "hi") as ask:
        request = await codex.hears()
        await codex.replies(request, "\x1b]0;title\x07", "notice", outcome=None)
        await codex.replies(request, "\x1b[2J\ud800")
        result = await ask.ends()
    assert (result.out, result.err) == ("�[2J�\n", "�]0;title�\n")


async def test_asks_in_turn_are_one_conversation_and_overlapping_ones_are_two(user, codex, flags):
    async with user.starts("ask", *flags, "one") as one:
        first = await codex.hears()
        async with user.starts("ask", *flags, "two") as two:
            second = await codex.hears()
            await codex.replies(second, "2")
            await codex.replies(first, "1")
            assert [(await ask.ends()).out for ask in (one, two)] == ["1\n", "2\n"]
    async with user.starts("ask", *flags, "three"):
        third = await codex.hears()
    assert third.sender == first.sender == second.sender
    assert conversation_of(third) == conversation_of(first) != conversation_of(second)


async def test_overlapping_asks_of_another_make_of_agent_each_get_their_own_answer(
    user, space, flags
):
    async with teammate(space, "codex") as other, user.starts("ask", *flags, "one") as one:
        first = await other.hears()
        async with user.starts("ask", *flags, "two") as two:
            await other.writes_back(await other.hears(), "2")
            assert (await two.ends()).out == "2\n"
        await other.writes_back(first, "1")
        assert (await one.ends()).out == "1\n"
        async with user.starts("ask", *flags, "three"):
            assert (await other.hears()).sender == first.sender


async def test_an_ask_beside_an_open_chat_keeps_its_answer_to_itself(user, space, codex, flags):
    async with (
        teammate(space, "other") as other,
        user.starts("chat", *flags, piped=True) as chat,
    ):
        await chat.types("/to other\nchatting\n")
        chatted = await other.hears()
        async with user.starts("ask", *flags, "--to", "other", "asking") as ask:
            await other.writes_back(await other.hears(), "For ask")
            assert (await ask.ends()).out == "For ask\n"
        await other.writes_back(chatted, "For chat")
        await chat.process.stdin.aclose()
        assert (await chat.ends()).out == "For chat\n"


async def test_a_cancel_finds_the_ask_that_was_given_up(user, codex, flags):
    async with user.starts("ask", *flags, "one") as one:
        first = await codex.hears()
        async with user.starts("ask", *flags, "two") as two:
            second = await codex.hears()
            two.process.send_signal(signal.SIGINT)
            await two.ends()
        await codex.replies(first, "1")
        await one.ends()

    for meant in (second, first):
        async with user.starts("ask", *flags, "/cancel") as ask:
            cancel = await codex.hears()
            await codex.replies(cancel, "Cancelled.", "notice", "cancelled")
            await ask.ends()
        assert conversation_of(cancel) == conversation_of(meant)


async def test_asks_that_share_credentials_take_turns_and_leave_other_mail(user, auth_space):
    flags = await admitted(auth_space)
    async with teammate(auth_space, "codex") as codex, user.starts("ask", *flags, "one") as one:
        first = await codex.hears()
        async with user.starts("ask", *flags, "two") as two:
            await two.shows("Waiting for another")
            impatient = await user.runs("ask", *flags, "--timeout", "0.1", "three")
            assert "Nothing was sent" in impatient.err
            await suspend(psutil.Process(two.process.pid))
            await codex.replies(first, "1")
            await codex.writes_back(first, "Sent before the second question")
            two.process.send_signal(signal.SIGCONT)
            await codex.replies(await codex.hears(), "2")
            assert [(await ask.ends()).out for ask in (one, two)] == ["1\n", "2\n"]
        async with user.starts("chat", *flags) as chat:
            await chat.shows("codex: Sent before the second question")


async def test_silence_is_an_unknown_outcome(user, codex, flags):
    result = await user.runs("ask", *flags, "--timeout", "0.5", "--json", "hi")
    assert (result.code, json.loads(result.out)["outcome"]) == (3, "unknown")
    assert result.err.startswith("[cotal-codex] No outcome after 0.5 s")


async def test_credentials_that_could_not_hear_the_answer_start_no_work(user, auth_space):
    access = auth_space.admit_sender()
    flags = ("--server", access.servers[0], "--creds", access.auth.path)
    result = await user.runs("ask", *flags, "--to", "local.codex", "Deploy it.")
    assert (result.code, "no inbox" in result.err) == (1, True)
    assert await auth_space.stored("DM") == []


async def test_an_interrupted_ask_does_not_pass_for_an_answered_one(user, codex, flags):
    async with user.starts("ask", *flags, "hi") as ask:
        await codex.hears()
        ask.process.send_signal(signal.SIGINT)
        result = await ask.ends()
    assert (result.code, result.err) == (130, "")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--image", "notes.txt", "hi"], "not a whole PNG"),
        (["--image", "cut.png", "hi"], "not a whole PNG"),
        (["--file", "/dev/zero", "hi"], "20 MB"),
        (["--file", "notes.txt"] * 11, "at most 10"),
        (["--file", ".", "hi"], "Is a directory"),
        (["--output-schema", "notes.txt", "hi"], "not a JSON Schema"),
        (["--conversation", "a b", "hi"], "not a name"),
        (["--last"], "No `ask` is remembered"),
        (["--commit", "Fix", "/diff"], "not a slash command"),
        (["--out", "notes.txt/files", "hi"], "Cannot save files"),
        (["--to", "", "hi"], "blank"),
        ([], "empty"),
    ],
)
async def test_a_question_that_cannot_be_put_gets_one_line(user, flags, args, cause):
    (user.workspace / "notes.txt").write_text("Just words.")
    (user.workspace / "cut.png").write_bytes(png(40)[:2000])
    result = await user.runs("ask", *flags, *args)
    [line] = result.err.splitlines()
    assert result.code == 1
    assert cause in line


async def test_an_answer_that_the_locale_cannot_spell_is_still_printed(user, codex, flags):
    async with user.starts("ask", *flags, "hi", env={"PYTHONIOENCODING": "ascii"}) as ask:
        await codex.replies(await codex.hears(), "Zoë")
        assert (await ask.ends()).out == "Zo?\n"


async def test_a_part_that_is_stored_twice_is_printed_once(user, space, codex, flags):
    async with user.starts("ask", *flags, "hi") as ask:
        request = await codex.hears()
        await codex.replies(request, "one ", outcome=None)
        part = (await space.stored_raw("DM"))[-1]
        await space.publish_raw(part["subject"], part["data"])
        await codex.replies(request, "two")
        assert (await ask.ends()).out == "one two\n"


async def test_user_credentials_come_from_the_variables(user, auth_space):
    access, ada = await auth_space.admit("ada", kind="endpoint", user_mode=True)
    env = {
        "COTAL_SERVERS": access.servers[0],
        "COTAL_OWNER": access.auth.owner,
        "COTAL_ACTOR": access.auth.actor,
        "COTAL_SENTINEL_CREDS": str(access.auth.sentinel),
        "COTAL_BEARER_CMD": json.dumps(access.auth.bearer_command),
        "COTAL_LIFECYCLE_UID": ada.lifecycle_uid,
    }
    async with teammate(auth_space, "codex") as codex, user.starts("ask", "hi", env=env) as ask:
        request = await codex.hears()
        await codex.replies(request, "hello")
        assert (await ask.ends()).out == "hello\n"
    assert request.sender == auth_space.principal(ada)


async def test_what_is_piped_in_follows_the_words_and_a_wait_for_it_is_told(user, codex, flags):
    async with user.starts("ask", *flags, "Review this", piped=True) as ask:
        await ask.shows("Waiting for stdin.*</dev/null")
        await ask.types("+ a line\n")
        await ask.process.stdin.aclose()
        assert (await codex.hears()).message.text == "Review this\n\n+ a line\n"


async def test_an_image_on_stdin_is_attached_and_other_bytes_are_refused(user, codex, flags):
    refused = await user.runs("ask", *flags, "What is it?", input=b"\x7fELF\0\0")
    assert (refused.code, "--file" in refused.err) == (1, True)

    async with user.starts("ask", *flags, "What is it?", piped=True) as ask:
        await ask.types(png())
        await ask.process.stdin.aclose()
        await codex.hears()
        request = (await codex.hears()).message
    assert (request.text, RequestOptions.of(request).attachments[0].kind) == (
        "What is it?",
        "image",
    )


async def test_a_teammate_that_would_ignore_an_attachment_is_sent_nothing(user, space, flags):
    (user.workspace / "notes.txt").write_text("Just words.")
    async with teammate(space, "codex"):
        result = await user.runs("ask", *flags, "--file", "notes.txt", "hi")
    assert (result.code, await space.stored("DM")) == (1, [])


@pytest.mark.parametrize("answer", ['{"n": "7"}', "Seven.", '{"n": NaN}'])
async def test_an_answer_that_does_not_fit_the_schema_fails(user, codex, flags, answer):
    (user.workspace / "schema.json").write_text('{"properties": {"n": {"type": "number"}}}')
    async with user.starts("ask", *flags, "--output-schema", "schema.json", "hi") as ask:
        await codex.replies(await codex.hears(), answer)
        result = await ask.ends()
    assert (result.code, result.out, "does not fit" in result.err) == (5, "", True)


@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        ('{"$schema": 5}', "1"),
        ('{"pattern": "a{99999999999999999999}"}', "1"),
        ('{"$ref": "#/x", "x": 5}', "1"),
        ('{"$ref": "#/x", "x": {"type": "odd"}}', "1"),
        ('{"multipleOf": 0.1}', "1e999"),
    ],
)
def test_what_the_validator_trips_over_is_explained(tmp_path, schema, answer):
    (path := tmp_path / "schema.json").write_text(schema)
    with pytest.raises((SetupError, ValueError), match=r"cannot be (used|checked)"):
        OutputSchema.read(path).checked(answer)


async def test_ask_waits_for_a_teammate_who_is_away_but_not_for_ever(user, space, flags):
    async with user.starts("ask", *flags, "hi") as ask:
        await ask.shows("Waiting for codex")
        async with teammate(space, "codex") as codex:
            await codex.replies(await codex.hears(), "Back.")
            assert (await ask.ends()).out == "Back.\n"
            async with user.starts("ask", *flags, "--to", "codx", "hi") as mistyped:
                await mistyped.shows(r"Waiting for codx to join, for up to 60 s\. Here now: codex")
    result = await user.runs("ask", *flags, "--to", "nobody", "--timeout", "2", "hi")
    assert (result.code, "Nobody named" in result.err) == (1, True)


async def test_last_prints_an_answer_that_came_late_and_does_so_again(user, any_space):
    flags = await admitted(any_space)
    async with teammate(any_space, "codex") as codex:
        async with user.starts("ask", *flags, "hi") as ask:
            request = await codex.hears()
            ask.process.send_signal(signal.SIGINT)
            await ask.ends()
        await codex.replies(request, "La", outcome=None)
        async with user.starts("ask", *flags, "--last") as last:
            await codex.replies(request, "Nearly.", "notice", outcome=None)
            await last.shows("Nearly.")
            await codex.replies(request, "te.")
            assert (await last.ends()).out == "Late.\n"
    assert (await user.runs("ask", *flags, "--last")).out == "Late.\n"
    assert "asked without --out" in (await user.runs("ask", *flags, "--last", "--out", "o")).err


async def test_on_a_terminal_ask_shows_the_steps_and_a_summary(user, codex, flags):
    async with user.starts("ask", *flags, "hi", terminal=True) as ask:
        request = await codex.hears()
        covers, summary = (request.message.id,), Summary(seconds=3, tokens=9)
        step = ReplyMark(type="progress", covers=covers, steps=(Step(kind="command", text="make"),))
        await codex.writes_back(request, "", extra=step.as_extra())
        await ask.shows(r"\$ make")
        answer = ReplyMark(type="answer", covers=covers, outcome="completed", summary=summary)
        await codex.writes_back(request, "Built.", extra=answer.as_extra())
        await ask.shows(r"Built\.\s+3s · no files changed · 9 tokens")
    assert RequestOptions.of(request.message).interest == "live"
    assert RequestOptions.of(request.message).interest == "live"


@pytest.mark.parametrize(
    "words",
    [
        ["- [ ] fix the test"],
        ["--json is broken"],
        ["See:", "-v\n-x", "--a=b c", "end"],
        ["/get", "--patch"],
        ["/new", "--from", "v1"],
    ],
)
async def test_a_word_with_spaces_or_a_slash_commands_option_is_no_flag(user, codex, flags, words):
    async with user.starts("ask", *words, *flags, "--name=Ada L") as ask:
        request = await codex.hears()
        await codex.replies(request, "Done.")
        assert (await ask.ends()).out == "Done.\n"
    assert (request.message.text, request.message.sender.name) == (" ".join(words), "Ada L")


@pytest.mark.parametrize(("outcome", "code"), [("cancelled", 0), ("refused", 2)])
@pytest.mark.parametrize("command", ["ask", "chat"])
async def test_a_cancel_that_works_is_a_success(user, codex, flags, command, outcome, code):
    text = ["/cancel"] if command == "ask" else []
    async with user.starts(command, *flags, *text) as running:
        if command == "chat":
            await running.types("/cancel\n/quit\n")
        await codex.replies(await codex.hears(), "Said.", "notice", outcome)
        assert (await running.ends()).code == code


@pytest.mark.parametrize(
    "answer", ["19.99", "```json\n19.99\n```", "\n```\r\n19.99\r\n```\n", "~~~JSON\n19.99\n~~~"]
)
def test_right_json_is_accepted_in_a_fence_and_as_decimals(answer):
    assert OutputSchema('{"type": "number", "multipleOf": 0.01}').checked(answer) == "19.99"


@pytest.mark.parametrize("draft", ["draft/2020-12/schema", "draft-07/schema#"])
def test_decimals_are_exact_at_any_depth_and_in_any_draft(draft):
    scheme = "https" if "2020" in draft else "http"
    schema = {"$schema": f"{scheme}://json-schema.org/{draft}", "multipleOf": 0.01}
    checker = OutputSchema(json.dumps(schema | {"items": {"$ref": "#"}}))
    assert checker.checked('[[19.99, 7, "a"], 1e30]') == '[[19.99, 7, "a"], 1e+30]'
    with pytest.raises(ValueError, match=r"19\.991 is not a multiple of 0\.01"):
        checker.checked("[[19.991]]")


@pytest.mark.parametrize("answer", ["Not this:\n```\n1\n```", "```\n1\n```\n```\n2\n```"])
def test_a_fence_among_other_text_is_no_answer(answer):
    with pytest.raises(ValueError, match="not JSON"):
        OutputSchema("{}").checked(answer)


async def test_a_mistyped_flag_is_refused_and_its_value_not_repeated(user, flags):
    result = await user.runs("ask", *flags, "--lnk=cotal://hunter2@127.0.0.1:1/main", "Hi.")
    assert (result.code, "--lnk" in result.err, "hunter2" in result.err) == (1, True, False)


@pytest.mark.parametrize("words", [("--from", "", "hi"), ("what", "is", "-V"), ("hi", "--version")])
async def test_a_flag_that_cannot_be_meant_is_refused(user, words):
    result = await user.runs("ask", "--server", "nats://127.0.0.1:1", *words)
    assert (result.code, result.err.endswith("See --help.\n")) == (1, True)


@pytest.mark.parametrize(("sent", "outcome"), [(0, None), (1, None), (2, "completed")])
def test_the_outcome_is_unknown_until_each_command_after_the_turn_has_been_sent(sent, outcome):
    printer, done = AnswerPrinter(as_json=True), ReplyMark(type="answer", outcome="completed")
    follow_ups = [AskResult(printer, mark=done)] * sent
    answer = AskResult(printer, mark=done, follow_ups=follow_ups, follow_ups_wanted=2)
    assert printer.print(answer, None) == outcome
