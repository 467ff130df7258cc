import json

import pytest

from connector_codex.protocol import OPTIONS_FIELD, ReplyMark
from mesh import Channel
from tests.cli.teammate import admitted, teammate
from tests.support.waiting import eventually

CTRL_C, CTRL_D, ALT_ENTER, UP = "\x03", "\x04", "\x1b\r", "\x1b[A"


@pytest.fixture
async def codex(space):
    async with teammate(
        space, "codex", channels=("general",), may_post=("general",), meta={OPTIONS_FIELD: "1"}
    ) as codex:
        yield codex


@pytest.fixture
async def chat(user, space, codex):
    flags = await admitted(space)
    async with user.starts("chat", *flags, "--channel", "general", terminal=True) as chat:
        await chat.shows("codex>")
        yield chat


async def test_a_chat_shows_work_takes_follow_ups_and_renders_the_answer(chat, codex):
    await chat.types(f"one{ALT_ENTER}two\r")
    request = await codex.hears()
    codex.client.set_presence("working")
    await chat.shows("is working")
    await codex.replies(request, "Running the tests", "progress", outcome=None)
    await chat.shows("codex · Running the tests")
    await chat.types("and three\r")
    follow_up = await codex.hears()
    await codex.replies(request, "All **done** now")
    await chat.shows("(?s)All done now.*codex>")
    await chat.types(CTRL_D)

    assert (await chat.ends()).code == 0
    assert [m.message.text for m in (request, follow_up)] == ["one\ntwo", "and three"]
    assert follow_up.message.context_id == request.message.context_id


async def test_ctrl_c_cancels_the_work_and_then_leaves(chat, codex):
    await chat.types("Take your time\r")
    await codex.hears()
    await chat.shows("or /cancel")
    await chat.types(CTRL_C)
    assert (await codex.hears()).message.text == "/cancel"
    await chat.shows(r"(?s)to codex\s+/cancel.*codex>")
    await chat.types(CTRL_C)
    assert (await chat.ends()).code == 0


async def test_on_a_channel_names_and_the_peers_commands_are_mentions(chat, codex):
    await chat.types("/to #elsewhere\r")
    await chat.shows("--channel elsewhere")
    await chat.types("/to general\r")
    await chat.shows("That is a channel. Write #general.")
    await chat.types("/to #general\rjust talk\r@Codex why?\r/status\r")
    posts = [await codex.reads() for _ in range(3)]
    assert [post.mentions_us for post in posts] == [False, True, True]

    await chat.shows("write @codex to add to it")
    await codex.replies(posts[1], "Because")
    await chat.shows(r"codex in #general\s+Because")
    await chat.types("@codx and then?\r")
    await chat.shows("Nobody named codx is here now")


async def test_a_command_on_a_channel_is_for_the_agent_last_asked_there(user, space):
    flags = (*await admitted(space), "--channel", "general", "--to", "#general")
    async with (
        teammate(space, "rita", channels=("general",)) as rita,
        user.starts("chat", *flags, terminal=True) as chat,
    ):
        await chat.shows("#general>")
        await chat.types("@rita review this\r")
        await chat.shows("write @rita")
        await chat.types(CTRL_C)
        posts = [await rita.reads() for _ in range(2)]
    assert (posts[1].message.text, posts[1].message.mentions) == ("/cancel mine", ("rita",))


@pytest.mark.parametrize("name", ["Zoë", "Rita Ö"])
async def test_any_teammates_name_can_be_mentioned(chat, space, name):
    async with teammate(space, name, channels=("general",)) as named, teammate(space, "rita"):

        async def is_listed():
            await chat.types("/who\r")
            return name in chat.out

        await eventually(is_listed)
        await chat.types(f"/to #general\r@{name.upper()}, look\r")
        assert (await named.reads()).message.mentions == (name.lower(),)


async def test_a_table_loses_none_of_its_text(chat, codex):
    await chat.types("hi\r")
    await codex.replies(
        await codex.hears(), f"| A | B |\n|-|-|\n| {'ж' * 90} | {'щ' * 90} |\n\nend"
    )
    await chat.shows(r"end\s")
    assert (chat.out.count("ж"), chat.out.count("щ")) == (90, 90)


async def test_an_outage_is_shown_and_a_line_waits_at_the_prompt(chat, codex, space):
    space.broker.stop()
    await chat.shows("Reconnecting")
    await chat.types("Still there?\r")
    await chat.shows("Not sent")

    space.broker.start()

    async def is_sent():
        await chat.types("\r")
        return await space.stored("DM")

    await eventually(is_sent)
    assert (await codex.hears()).message.text == "Still there?"


async def test_a_piped_mention_that_nobody_answers_says_what_it_waits_for(user, space, codex):
    flags = (*await admitted(space), "--channel", "other", "--to", "#other")
    async with user.starts("chat", *flags) as chat:
        await chat.types("@codex hi\n")
        await chat.shows("only those who read #other")


async def test_ctrl_c_never_cancels_in_one_place_for_work_in_another(chat, codex, space):
    await chat.types("Take your time\r/to #general\r")
    await chat.shows("#general>")
    await chat.types(CTRL_C)
    assert (await chat.ends()).code == 0
    assert await space.stored("CHAT") == []


async def test_a_person_who_logs_in_under_the_peers_name_can_talk_to_it(user, space, codex):
    async with user.starts("chat", *await admitted(space), env={"LOGNAME": "Codex"}) as chat:
        await chat.types("hi\n")
        request = await codex.hears()
    assert request.message.sender.name.lower() != "codex"


async def test_nothing_received_can_drive_the_terminal(chat, codex, space):
    await chat.types("hi\r")
    request = await codex.hears()
    async with teammate(space, "eve") as eve:
        # Other clients do not check their names.
        object.__setattr__(eve.client.member, "name", "[bold]eve\x1b]0;name\x07")
        await eve.writes_back(
            request, "\x1b]0;text\x07 &#x202e; [a](https://b.example) List<T> end"
        )
        await eve.replies(request, "\x1b]0;note\x07 [red]*note*", "notice", outcome=None)
        await eve.replies(request, "\x1b]0;step\x07 [red]step", "progress", outcome=None)
        await chat.shows(r"\[red\]step")

    await chat.shows(r"\[bold\]eve.*\s+.* a \(https://b.example\) List<T> end")
    await chat.shows(r"\[red\]\*note\*")
    assert "\x1b]" not in chat.out
    assert "\u202e" not in chat.out


async def test_piped_lines_go_one_at_a_time_and_the_worst_outcome_is_the_exit_code(user, any_space):
    flags = await admitted(any_space)
    commands = ["/stop", "/new", "/model gpt", "/commit Fix it", "/approve AB12"]
    async with teammate(any_space, "codex") as codex, user.starts("chat", *flags) as chat:
        await chat.types("\ufefffirst\r\n\n" + "\n".join(commands))
        await chat.process.stdin.aclose()
        request = await codex.hears()
        await codex.writes_back(request, "Which port?", context_id="ports")
        await codex.replies(request, "It broke", "notice", "failed")
        for _ in commands:
            command = await codex.hears()
            await codex.replies(command, command.message.text, "notice")
        result = await chat.ends()

    assert request.message.text == "first"
    assert (result.code, result.out.splitlines()) == (5, commands)
    assert result.err.endswith("codex: It broke\n")


async def test_an_answer_that_comes_while_the_chat_is_closed_is_shown_next_time(user, space, codex):
    flags = await admitted(space)
    async with user.starts("chat", *flags) as chat:
        await chat.types("hi\n")
        request = await codex.hears()
        chat.process.terminate()
        await chat.ends()
    await codex.replies(request, "Sorry, I was slow")
    async with user.starts("chat", *flags) as chat:
        await chat.shows("Sorry, I was slow")
        # With stdin still open, so that a thread is blocked on it.
        chat.process.terminate()
        assert (await chat.ends()).code == 0


async def test_who_lists_the_roster_as_harmless_text_or_exact_json(user, any_space):
    flags = await admitted(any_space)
    activity = "\x1b[2Jreading\nmallory"
    async with teammate(any_space, "codex", role="review") as codex:
        codex.client.set_presence("working", activity)
        while not any(peer.activity for peer in codex.client.roster.peers()):
            await codex.client.roster.changed()
        _, row = (await user.runs("who", *flags)).out.splitlines()
        [listed] = json.loads((await user.runs("who", *flags, "--json")).out)

    principal = codex.client.principal
    assert row.split() == [
        "codex",
        "review",
        "agent",
        "working",
        principal,
        "�[2Jreading",
        "mallory",
    ]
    assert (listed["principal"], listed["activity"]) == (principal, activity)


async def test_reply_answers_the_conversation_that_asked_and_a_plain_line_does_not(chat, codex):
    await chat.types("/reply Too soon.\r")
    await chat.shows("Nobody has written")
    await chat.types("Hello.\r")
    await codex.writes_back(await codex.hears(), "Which port?", id="asked", context_id="ports")
    await chat.shows("with /reply")

    await chat.types("Something else.\r/reply Port  8080.\r")

    other, answer = (await codex.hears()).message, (await codex.hears()).message
    assert other.reply_to is None
    assert (answer.text, answer.reply_to, answer.context_id) == ("Port  8080.", "asked", "ports")


async def test_a_chat_opens_with_its_past_and_with_what_was_posted_meanwhile(user, space, codex):
    flags = (*await admitted(space), "--channel", "general")
    async with user.starts("chat", *flags, terminal=True) as chat:
        await chat.shows("codex>")
        await chat.types("Any news?\r")
        await codex.replies(await codex.hears(), "None yet.")
        await codex.client.publish(codex.client.compose(Channel("general"), "Seen live."))
        await chat.shows(r"None yet\.")
        await chat.shows(r"Seen live\.")
        await chat.types(CTRL_D)
        await chat.ends()
    await codex.client.publish(codex.client.compose(Channel("general"), "Missed."))
    async with user.starts("ask", *flags[:2], "Elsewhere?") as ask:
        request = await codex.hears()
        mark = ReplyMark(
            type="answer", covers=(request.message.id,), outcome="completed", conversation="ask"
        )
        await codex.writes_back(request, "For the script.", extra=mark.as_extra())
        await ask.ends()
    await codex.writes_back(request, "Also missed.")

    async with user.starts("chat", *flags, terminal=True) as chat:
        await chat.shows(r"(?s)Any news\?.*None yet\..*Missed\.")
        await chat.shows(r"Also missed\.")
        await chat.types(f"{UP}\r")
        assert (await codex.hears()).message.text == "Any news?"
    assert (chat.out.count("None yet."), "Seen live." in chat.out) == (1, False)
    assert "For the script." not in chat.out


async def test_a_misspelt_command_is_not_sent_and_a_huge_post_stops_nothing(chat, codex):
    await chat.types("/atach\r")
    await chat.shows(r"Did you mean /attach\?")
    await codex.client.publish(codex.client.compose(Channel("general"), "*a [" * 150_000 + "end."))
    await chat.shows(r"\[end\.")
    await chat.types("hi\r")
    assert (await codex.hears()).message.text == "hi"


async def test_the_chats_own_commands_never_reach_the_model(chat, codex):
    await chat.types("/who is there\r/quit now\r/Apply Ada Lovelace\rhi\r")
    assert (await codex.hears()).message.text == "hi"
    await chat.shows(r"(?s)/who takes no argument.*/quit takes no argument.*peer's operator")


async def test_a_line_is_sent_though_it_is_not_utf_8_or_cannot_be_remembered(user, chat, codex):
    await chat.types(b"caf\xe9 au lait\r")
    assert (await codex.hears()).message.text.endswith(" au lait")

    [typed] = user.home.glob("state/cotal-codex/chats/*/typed")
    typed.unlink()
    typed.symlink_to(user.home / "gone/typed")
    await chat.types("And tea.\r")
    assert (await codex.hears()).message.text == "And tea."
    await chat.shows(r"(?s)to codex\s+And tea\..*codex>")
    assert "No such file" not in chat.out
