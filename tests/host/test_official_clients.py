"""The habits of Cotal's own agents, and of a person's own clients."""

import re
from dataclasses import replace

from structlog.testing import capture_logs

from tests.mesh.helpers import events
from tests.support.machine import put
from tests.support.peer import answering
from tests.support.space import USER
from tests.support.waiting import eventually


class OfficialAgent:
    """Its `cotal_dm`, which takes each DM for an answer to the oldest that it has left open."""

    def __init__(self, teammate):
        self.teammate = teammate
        self.answered = 0

    async def dms(self, text):
        unanswered = self.teammate.heard[self.answered :]
        assert len({heard.message.context_id for heard in unanswered}) < 2, "It would refuse."
        if not unanswered:
            return await self.teammate.says(text)
        self.answered += 1
        return await self.teammate.answers(unanswered[0], text)


async def test_an_official_agents_dm_is_a_request_whatever_its_stamp(team, model):
    await team.peer()
    alice, bob, bot = await team.person(), await team.person("bob"), await team.agent()
    official = OfficialAgent(bot)
    for person, word in ((alice, "walrus"), (bob, "heron")):
        ask = await person.says("Tell the bot.")
        (await model.asked()).calls("cotal_dm", to="bot", text=f"Mind the {word}.")
        (await model.asked()).says("Told.")
        await person.outcome_of(ask)
    await bot.hears("heron")
    model.script = answering("Done.")

    for _ in range(3):
        assert (await bot.outcome_of(await official.dms("Fix the weasel."))).text == "Done."

    for person in (alice, bob):
        await person.outcome_of(await person.says("Well?"))
        assert "weasel" not in model.requests[-1].everything


async def test_an_ask_gets_an_answer_that_is_stamped_with_an_older_message(team, model):
    await team.peer()
    alice, bot = await team.person(), await team.agent()
    official = OfficialAgent(bot)
    hello = await official.dms("Hello.")
    (await model.asked()).says("Hello to you.")
    await bot.outcome_of(hello)

    for person, word in ((alice, "walrus"), (await team.person("bob"), "heron")):
        await person.says("Find out.")
        (await model.asked()).calls("cotal_ask", to="bot", text=f"Is it a {word}?")
        await bot.hears(word)
        await official.dms("It is.")
        request = await model.asked("It is.")
        assert "[answer from" in request.tool_output
        request.says("Found.")
        await person.hears("Found.")

    model.script = answering("Done.")
    await bot.outcome_of(await official.dms("Fix the weasel."))
    await alice.outcome_of(await alice.says("Well?"))
    assert "weasel" not in model.requests[-1].everything


async def asks_in_vain(person, model, text):
    ask = await person.says("Find out.")
    (await model.asked()).calls("cotal_ask", to="bot", text=text, timeout_s=0.05)
    (await model.asked("No answer in time")).says("I will know later.")
    await person.outcome_of(ask)


async def test_only_the_first_late_reply_reaches_the_scope_that_asked(team, model):
    peer, alice, bot = await team.peer(), await team.person(), await team.agent()
    await asks_in_vain(alice, model, "Which animal?")
    await peer.restart()
    question, model.script = await bot.hears("Which animal?"), answering("Noted.")

    for text in ("A walrus.", "Fix the weasel."):
        assert (await bot.outcome_of(await bot.answers(question, text))).text == "Noted."

    await alice.outcome_of(await alice.says("Well?"))
    assert "[DM from bot] A walrus." in model.requests[-1].prompt.partition("📨")[0]
    assert "weasel" not in model.requests[-1].everything


async def test_a_dm_that_could_be_for_either_of_two_scopes_reaches_neither(team, model):
    await team.peer()
    alice, bob, bot = await team.person(), await team.person("bob"), await team.agent()
    official = OfficialAgent(bot)
    await asks_in_vain(alice, model, "Which animal?")
    ask = await bob.says("Ask too.")
    (await model.asked()).calls("cotal_ask", to="bot", text="Which bird?")
    await bot.hears("Which bird?")
    model.script = answering("Noted.")

    await bot.outcome_of(await official.dms("A walrus or a heron."))
    await bob.says("/cancel")
    await bob.outcome_of(ask)
    await bot.outcome_of(await official.dms("Fix the weasel."))

    for person in (alice, bob):
        await person.outcome_of(await person.says("Well?"))
        assert not re.search("walrus|weasel", model.requests[-1].everything)


async def test_an_owners_chats_and_cli_are_one_scope_and_each_gets_its_replies(team, model):
    peer = await team.peer()
    cli, agent, chat = f"{USER}.cli", f"{USER}.helper", f"{USER}.chat_{'b' * 26}"

    async def says(sender, text):
        await team.raw(sender, team.space.envelope(sender, text))

    async def answered():
        sent = await team.space.stored("DM")
        told = {message.address.principal for message in sent if message.text == "Both done."}
        return told == {cli, chat}

    await says(cli, "Feed the walrus.")
    first = await model.asked()
    await says(chat, "And the heron.")
    await says(agent, "Feed the weasel.")
    assert "walrus" not in (await model.asked("weasel")).everything
    first.calls("cotal_channels")
    second = await model.asked("heron")
    assert second.thread == first.thread
    second.says("Both done.")

    await eventually(answered)
    assert peer.scopes().keys() == {f"dm:{cli}", f"dm:{agent}"}


async def test_a_conversation_that_works_in_another_project_is_said_to(team, model):
    peer, alice, bob = await team.peer(), await team.person(), await team.person("bob")
    model.script = answering("Done.")
    await alice.outcome_of(await alice.says("Begin."))
    other = put(team.folder / "other/file").parent

    with capture_logs() as logs:
        await peer.restart(
            codex=replace(peer.settings.codex, workspace=other, workspace_given=False)
        )

    [warning] = events(logs, "threads.work_elsewhere")
    assert (warning["folder"], warning["count"]) == (str(peer.workspace), 1)
    assert "began in" in (status := await alice.has_steered())
    assert str(team.folder) not in status
    assert "began in" not in await bob.has_steered()
