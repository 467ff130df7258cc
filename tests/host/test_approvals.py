"""Operators decide on approvals, and a scope's own people answer Codex's questions."""

from dataclasses import dataclass

import anyio
import pytest

from connector_codex.host.access import AccessRules
from connector_codex.settings import ApprovalMode
from connector_codex.stand_in import responses
from tests.support.peer import Teammate
from tests.support.space import USER
from tests.support.waiting import eventually

HOST = "packages.test"
FETCH = f"curl -sS https://{HOST}/"


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    """The names that the proxy went on to look up. None has an address."""
    names, getaddrinfo = [], anyio.getaddrinfo

    async def look_up(host, *args, **options):
        if not host.endswith(".test"):
            return await getaddrinfo(host, *args, **options)
        names.append(host)
        raise OSError

    monkeypatch.setattr(anyio, "getaddrinfo", look_up)
    return names


@dataclass
class Pending:
    alice: Teammate
    operator: Teammate
    code: str

    async def reply_to(self, who, text, **fields):
        return await who.outcome_of(await who.says(text, **fields))


async def pending(team, model, **options):
    """Alice's turn, waiting for leave to reach a host."""
    alice, operator = await team.person(), await team.person("olga")
    operators, allowed = frozenset({operator.principal}), frozenset({alice.principal})
    await team.peer(approvals=ApprovalMode.ASK, operators=operators, allow_from=allowed, **options)
    await alice.says("Fetch it.")
    (await model.asked()).runs(f"{FETCH} & {FETCH}; wait")
    request = await operator.hears(HOST)
    assert f"/approve {request.mark['approval']} " in request.text
    return Pending(alice, operator, request.mark["approval"])


async def test_an_approval_counts_only_from_an_operator_and_only_for_its_turn(team, model, lookups):
    p = await pending(team, model)
    approve = f"/approve {p.code.lower()}"
    await p.alice.sees(team.peers[0], lambda presence: presence.status == "waiting")

    assert (await p.reply_to(p.alice, approve)).outcome == "refused"
    from_a_model = {"x-codex": {"type": "message", "origin": "x"}}
    assert (await p.reply_to(p.operator, approve, extra=from_a_model)).outcome == "refused"
    assert "waiting for an operator" in await p.alice.has_steered()
    assert (await p.reply_to(p.operator, approve)).text == "Approved."

    (await model.asked()).says("Fetched.")
    assert lookups == [HOST, HOST]
    assert (await p.reply_to(p.operator, approve)).outcome == "refused"
    await p.alice.hears("Fetched.")
    await p.alice.says("Again.")
    (await model.asked("Again.")).runs(FETCH)
    await eventually(lambda: sum(HOST in heard.text for heard in p.operator.heard) == 2)
    assert lookups == [HOST, HOST]


@pytest.mark.parametrize("how", ["deny", "silence"])
async def test_a_denial_or_silence_lets_the_turn_go_on_without_it(team, model, lookups, how):
    p = await pending(team, model, decision=0.1 if how == "silence" else 600)

    if how == "deny":
        await p.reply_to(p.operator, f"/deny {p.code}")

    await model.asked("403")
    assert (await p.reply_to(p.operator, f"/approve {p.code}")).outcome == "refused"
    assert not lookups


@pytest.mark.parametrize("end", ["cancel", "death"])
async def test_no_approval_outlives_its_request(team, model, lookups, end):
    p = await pending(team, model)

    if end == "cancel":
        await p.reply_to(p.alice, "/cancel")
    else:
        await team.peers[0].kill_app_server()
        await model.asked("may be partly done")

    assert (await p.reply_to(p.operator, f"/approve {p.code}")).outcome == "refused"
    assert not lookups


async def test_without_approvals_the_asker_and_the_model_learn_the_host_and_the_flag(team, model):
    await team.peer()
    alice = await team.person()
    await alice.says("Fetch it.")

    (await model.asked()).runs(f"{FETCH}; {FETCH}; curl -s 'https://h[1-30].test'")

    assert f"--allow-host {HOST}" in (await model.asked()).instructions
    await alice.catches_up()
    assert sum(f"--allow-host {HOST}" in heard.text for heard in alice.heard) == 1
    assert sum("--allow-host" in heard.text for heard in alice.heard) == 8


async def test_an_owner_stands_for_its_people_and_not_its_agents(team):
    chat, posing = f"{USER}.chat_{'b' * 26}", await team.person(user_mode=True)
    record = {"card": {"id": chat, "name": "ada"}, "status": "idle", "ts": 1}
    await team.space.publish_raw(f"$KV.cotal_presence_main.{chat}", record)
    agent = await team.agent(user_mode=True)
    other = await team.person("bob")
    await other.sees(agent, bool)

    people = AccessRules(other.client.roster, frozenset({USER}), frozenset({USER}))

    assert people.operator_principals() == {chat}
    assert people.is_operator(f"{USER}.cli")
    assert not any(map(people.is_operator, (agent.principal, posing.principal, f"{chat}x")))
    assert people.admits(agent.principal)
    assert not people.admits(other.principal)


def question():
    options = [{"label": label, "description": label} for label in ("Red", "Blue")]
    prompt = {"id": "colour", "header": "Colour", "question": "Which colour?", "options": options}
    return responses.function_call("request_user_input", {"questions": [prompt]})


async def test_a_question_goes_to_the_scope_that_asked(team, model):
    await team.peer()
    alice, bob = await team.person(), await team.person("bob")
    ask = await alice.says("Paint it.")

    (await model.asked()).sends(question())
    assert "[Red] [Blue]" in (await alice.hears("Which colour?")).text
    await bob.says("Pink.")
    await model.asked("Pink.")
    reply = await alice.says("Green.")

    request = await model.asked("Green.")
    assert "Green." in request.tool_output
    assert "Pink." not in request.everything
    request.says("It is green.")
    assert (await alice.outcome_of(ask)).covers == [ask.id, reply.id]


@pytest.mark.parametrize("kind", ["agent", "endpoint"])
async def test_a_question_that_no_person_answers_does_not_hold_the_turn(team, model, kind):
    asker = await team.person(kind=kind)
    await team.peer(decision=600 if kind == "agent" else 0.1)
    await asker.says("Paint it.")

    (await model.asked()).sends(question())

    await model.asked('"answers":{}')


async def test_a_queued_command_does_not_hold_back_the_answer_to_a_question(team, model):
    await team.peer()
    alice = await team.person()
    await alice.says("Paint it.")
    (await model.asked()).sends(question())
    await alice.hears("Which colour?")

    await alice.says("/diff")
    await alice.says("Green.")

    assert "Green." in (await model.asked()).tool_output


async def test_a_question_on_a_channel_says_how_to_answer_it(team, model):
    await team.peer()
    alice = await team.person()
    await alice.mentions("Paint it.")
    (await model.asked()).sends(question())

    assert "mention me" in (await alice.hears("Which colour?")).text
    await alice.mentions("Green.")

    assert "Green." in (await model.asked()).tool_output
