"""The client against the real Codex: what each call does, and the events that come of it."""

import pytest

from connector_codex.app_server import (
    AgentMessage,
    CommandRun,
    ItemCompleted,
    PlanUpdated,
    Question,
    Refused,
    Retrying,
    TokenUsage,
    ToolCall,
    TurnCompleted,
    TurnStarted,
    UserInputRequest,
    UserMessage,
)
from connector_codex.stand_in import responses
from tests.support.model import PLAIN_TOOLS

LOOK_UP = {
    "type": "function",
    "name": "look_up",
    "description": "Look a word up.",
    "inputSchema": {"type": "object", "properties": {"word": {"type": "string"}}},
}
COLOUR = {
    "id": "colour",
    "header": "Colour",
    "question": "Which colour?",
    "options": [{"label": name, "description": name} for name in ("Red", "Blue")],
}


def completed_items(talk):
    return [event.item for event in talk.events if isinstance(event, ItemCompleted)]


async def test_a_turn_reports_its_steps_in_order_and_can_be_read_back(any_machine):
    async with any_machine.running() as peer:
        talk = await peer.open()
        turn = await peer.server.start_turn(
            talk.thread.id, "Go.", client_id="first", environment=talk.thread.environment
        )
        (await peer.model.asked("Go.")).calls(
            "update_plan",
            plan=[
                {"step": "Look", "status": "completed"},
                {"step": "Mend", "status": "in_progress"},
            ],
        )
        (await peer.model.asked()).runs("echo hi")
        (await peer.model.asked("hi")).sends(
            responses.message("Nearly.", "commentary"), responses.message("Done.")
        )
        await talk.next(TurnCompleted)
        (past,) = await peer.server.recent_turns(talk.thread.id)

    assert talk.events[0] == TurnStarted(turn)
    assert talk.events[-1] == TurnCompleted(turn, "completed", None)
    (plan,) = [event for event in talk.events if isinstance(event, PlanUpdated)]
    assert (len(plan.steps), plan.in_progress) == (2, "Mend")
    usage = [event for event in talk.events if isinstance(event, TokenUsage)][-1]
    assert (usage.total, usage.last) == (330, 110)
    asked, command, *said = completed_items(talk)
    assert asked == UserMessage("first")
    assert isinstance(command, CommandRun)
    assert "echo hi" in command.command
    assert (command.succeeded, command.exit_code) == (True, 0)
    assert said == [AgentMessage("Nearly.", "commentary"), AgentMessage("Done.", "answer")]
    assert (past.id, past.status, past.items) == (turn, "completed", completed_items(talk))


async def test_a_steer_joins_the_turn_and_an_interrupt_ends_it(machine):
    async with machine.running() as peer:
        talk, server = await peer.open(), peer.server
        first = await talk.ask()
        await first.stalls()
        turn = (await talk.next(TurnStarted)).turn
        await server.steer(talk.thread.id, turn, "Also this.", client_id="second")
        await first.dropped()
        second = await peer.model.asked("Also this.")
        await server.interrupt(talk.thread.id, turn)
        await second.dropped()
        assert (await talk.next(TurnCompleted)).status == "interrupted"
        assert UserMessage("second") in completed_items(talk)
        with pytest.raises(Refused, match="no active turn"):
            await server.steer(talk.thread.id, turn, "Too late.", client_id="third")


async def test_odd_and_huge_text_gets_through_both_ways(machine):
    async with machine.running() as peer:
        talk = await peer.open()
        await talk.send("lone \ud800, \u2028, \0 and 🙂")
        request = await peer.model.asked("lone \ufffd, \u2028, \0 and 🙂")
        request.says("é\u2028" * 1_000_000)
        await talk.next(TurnCompleted)
        assert completed_items(talk)[-1].text == "é\u2028" * 1_000_000
        with pytest.raises(Refused, match="1048576"):
            await talk.send("x" * 1_048_577)


async def test_a_retry_is_told_from_a_failure_and_both_carry_their_cause(machine):
    async with machine.running(options=("model_providers.scripted.stream_max_retries=1",)) as peer:
        talk = await peer.open()
        (await talk.ask()).fails(401)
        assert (await talk.next(Retrying)).error.http_status == 401
        (await peer.model.asked()).fails(429, "usage_limit_reached")
        ended = await talk.next(TurnCompleted)
    assert (ended.status, ended.error.code) == ("failed", "usageLimitExceeded")


async def test_a_tool_call_is_answered_once_or_declined_if_nobody_listens(any_machine):
    async with any_machine.running() as peer:
        talk = await peer.open(tools=[LOOK_UP])
        (await talk.ask()).calls("look_up", word="heron")
        call = await talk.next(ToolCall)
        assert (call.tool, call.arguments) == ("look_up", {"word": "heron"})
        call.respond("A bird.")
        call.decline()
        request = await peer.model.asked("A bird.")
        peer.server.unlisten(talk.thread.id)
        request.calls("look_up", word="egret")
        await peer.model.asked("not available")


async def test_codex_can_ask_a_question_and_gets_the_answer(any_machine):
    async with any_machine.running() as peer:
        talk = await peer.open()
        # In code mode too this is a plain function call, and not one made from JavaScript.
        (await talk.ask()).sends(
            responses.function_call("request_user_input", {"questions": [COLOUR]})
        )
        question = await talk.next(UserInputRequest)
        assert question.questions == (Question("colour", "Which colour?", ("Red", "Blue")),)
        question.respond({"colour": "Green"})
        await peer.model.asked("Green")


async def test_a_note_sent_mid_turn_is_not_taken_for_the_answer(machine):
    async with machine.running() as peer:
        talk = await peer.open()
        note = responses.function_call("send_message_to_user_async", {"message": "Halfway."})
        (await talk.ask()).sends(note)
        await talk.finish(await peer.model.asked())
    assert AgentMessage("Halfway.", "aside") in completed_items(talk)


async def test_a_change_of_model_reaches_the_next_turn(machine):
    async with machine.running() as peer:
        talk = await peer.open()
        await peer.server.use_model(talk.thread.id, PLAIN_TOOLS)
        assert (await talk.chat()).model == PLAIN_TOOLS


async def test_instructions_can_be_added_and_outlive_a_compaction(machine):
    async with machine.running() as peer:
        talk = await peer.open(instructions="Be brief.")
        await talk.chat()
        await peer.server.add_instructions(talk.thread.id, "Be kind.")
        assert "Be kind." in (await talk.chat()).instructions
        await peer.server.compact(talk.thread.id)
        await talk.finish(await peer.model.asked())
        assert "Be brief." in (await talk.chat()).instructions


async def test_the_rate_limits_that_come_with_an_answer_are_kept(machine):
    async with machine.running() as peer:
        talk = await peer.open()
        request = await talk.ask()
        request.says("Done.")
        request.response.headers["x-codex-primary-used-percent"] = "42"
        request.response.headers["x-codex-primary-reset-at"] = "4000000000"
        await talk.next(TurnCompleted)
        await talk.chat()
    (window,) = peer.server.rate_windows.values()
    assert window.used_percent == 42
