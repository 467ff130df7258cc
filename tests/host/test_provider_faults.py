"""When the model's provider fails, the sender learns why and no work is dropped in silence."""

import json

import pytest

from tests.support.peer import answering
from tests.support.waiting import eventually


def failing(status, code=None):
    async def script(request):
        request.fails(status, code)

    return script


@pytest.mark.parametrize(
    ("status", "code", "attempts", "condition", "cause"),
    [
        (500, None, 3, "server", "internal error"),
        (429, None, 3, "rate_limit", "rate of requests"),
        (400, "invalid_request_error", 1, "request", "refused the request"),
        (403, None, 1, "request", "forbade"),
        (413, None, 1, "context", "too long"),
        (404, "model_not_found", 1, "model", "does not offer the model"),
    ],
)
async def test_a_failure_ends_in_a_notice_with_its_cause(
    team, model, status, code, attempts, condition, cause
):
    peer, alice = await team.peer(), await team.person()
    model.script = failing(status, code)

    notice = await alice.outcome_of(await alice.says("Work."))

    assert (notice.type, notice.outcome) == ("notice", "failed")
    assert cause in notice.text
    assert len(model.requests) == attempts
    assert (await alice.sees(peer, lambda p: p.condition)).condition.code == condition
    await peer.has_settled_all()
    model.script = answering("Better.")
    await alice.outcome_of(await alice.says("And now?"))
    await alice.sees(peer, lambda presence: not presence.condition)


async def test_a_passing_fault_is_retried_without_a_word(team, model):
    await team.peer()
    alice = await team.person()

    ask = await alice.says("Work.")
    (await model.asked()).fails(500)
    (await model.asked("may be partly done")).says("Done.")

    await alice.outcome_of(ask)
    assert [heard.text for heard in alice.heard] == ["Done."]


async def test_an_error_that_codex_retries_is_not_a_failure(team, model):
    options = ("model_providers.scripted.stream_max_retries=2",)
    peer, alice = await team.peer(options=options, retries=()), await team.person()

    ask = await alice.says("Work.")
    (await model.asked()).fails(502)
    (await model.asked()).says("Done.")

    assert (await alice.outcome_of(ask)).text == "Done."
    assert peer.scopes()[f"dm:{alice.principal}"].turns == 1


@pytest.mark.parametrize(
    ("status", "code", "condition"),
    [
        (401, None, "auth"),
        (429, "usage_limit_reached", "billing"),
        (429, "project_spend_limit_exceeded", "billing"),
        (402, None, "billing"),
    ],
)
async def test_work_is_kept_through_a_login_fault_or_usage_limit(
    team, model, status, code, condition
):
    peer = await team.peer(account_retry=0.05)
    alice, bob = await team.person(), await team.person("bob")
    model.script = failing(status, code)

    ask, other = await alice.says("Work. " + "x" * 5000), await bob.says("More work.")
    await eventually(lambda: len(model.requests) >= 5)
    assert (await alice.sees(peer, lambda p: p.condition)).condition.code == condition
    assert await peer.unacked() == 2
    model.script = answering("Done.")

    for person, request in (alice, ask), (bob, other):
        await person.outcome_of(request)
        assert [(heard.type, heard.outcome) for heard in person.heard] == [
            ("notice", None),
            ("answer", "completed"),
        ]
    assert max(request.everything.count("x" * 5000) for request in model.requests) == 1
    await alice.sees(peer, lambda presence: not presence.condition)


async def test_a_usage_limit_says_when_it_resets(team, model):
    await team.peer(account_retry=600)
    alice = await team.person()
    await alice.says("Work.")
    request = await model.asked()

    request.fails(429, "usage_limit_reached")
    window = {"used-percent": "100", "window-minutes": "300", "reset-at": "4102448400"}
    request.response.headers.update({f"x-codex-primary-{k}": v for k, v in window.items()})

    assert "resets at 2100-01-01 01:00 UTC" in (await alice.hears("usage limit")).text
    assert "5-hour limit, until 2100-01-01 01:00 UTC" in await alice.has_steered()


async def test_a_new_login_is_taken_up_without_a_restart(team, model):
    async def check_the_key(request):
        is_good = request.headers["Authorization"] == "Bearer sk-new"
        request.says("Done.") if is_good else request.fails(401)

    options = ("model_providers.scripted.requires_openai_auth=true",)
    peer, alice = await team.peer(start=False, options=options, ping=0.5), await team.person()
    login = peer.settings.codex.codex_home / "auth.json"
    login.write_text(json.dumps({"OPENAI_API_KEY": "sk-revoked"}))
    model.script = check_the_key
    await peer.start()
    ask = await alice.says("Work.")
    await alice.hears("login")

    login.write_text(json.dumps({"OPENAI_API_KEY": "sk-new"}))

    assert (await alice.outcome_of(ask)).text == "Done."


async def test_a_peer_without_an_account_hands_its_anycasts_to_another(team, model):
    broken = await team.peer(role="coder", account_retry=600)
    alice = await team.person()
    ask = await alice.anycasts("Work.")
    (await model.asked()).fails(401)
    await alice.hears("login")
    later = await alice.anycasts("More work.")
    model.script = answering("Done.")

    working = await team.peer("second", role="coder")

    for request in (ask, later):
        assert (await alice.outcome_of(request)).sender == working.principal
    assert broken.scopes()[f"dm:{alice.principal}"].turns == 1
    assert broken.scopes()[f"dm:{alice.principal}"].open_requests == 0


async def test_a_lone_peer_takes_its_anycast_again_when_the_account_is_back(team, model):
    await team.peer(role="coder")
    alice = await team.person()

    ask = await alice.anycasts("Work. " + "x" * 5000)
    for _ in range(2):
        (await model.asked("Work.")).fails(401)
    (await model.asked("Work.")).says("Done.")

    await alice.outcome_of(ask)
    assert [heard.type for heard in alice.heard] == ["notice", "answer"]
    assert model.requests[-1].everything.count("x" * 5000) == 1


async def test_waiting_work_is_told_once_and_new_work_is_told_too(team, model):
    async def limit_alice(request):
        if "alice" in request.prompt:
            request.fails(429, "usage_limit_reached")
        else:
            request.says("Yes.")

    async def rests_after(attempts):
        return len(model.requests) == attempts and "after a fault" in await alice.has_steered()

    peer = await team.peer(account_retry=600)
    alice, bob = await team.person(), await team.person("bob")
    model.script = limit_alice
    ask = await alice.says("Work.")
    await alice.hears("usage limit")

    await bob.outcome_of(await bob.says("Hello."))
    await eventually(lambda: rests_after(3))
    await peer.restart()
    await eventually(lambda: rests_after(4))
    await alice.outcome_of(await alice.says("/cancel"))
    later = await alice.says("More work.")

    await eventually(lambda: alice.about(later))
    assert [heard.outcome for heard in alice.about(ask)] == [None, "cancelled"]


@pytest.mark.parametrize("way", ["says", "anycasts"])
async def test_a_limit_on_one_scopes_model_holds_up_that_scope_alone(team, model, way):
    async def limit_one_model(request):
        if request.model == "scarce":
            request.fails(429, "usage_limit_reached")
        else:
            request.says("Yes.")

    await team.peer(role="coder", account_retry=600)
    alice, bob = await team.person(), await team.person("bob")
    model.script = limit_one_model
    await alice.outcome_of(await alice.says("/model scarce"))
    await getattr(alice, way)("Work.")
    notice = await alice.hears("usage limit")

    for _ in range(3):
        assert (await bob.outcome_of(await bob.anycasts("Hello."))).text == "Yes."

    assert "/model default" in notice.text
    assert [request.model for request in model.requests].count("scarce") == 1


async def test_work_on_a_scopes_own_model_resumes_when_its_limit_lifts(team, model):
    await team.peer(role="coder")
    alice = await team.person()
    await alice.outcome_of(await alice.says("/model scarce"))

    for ask in (alice.says, alice.anycasts):
        request = await ask("Work.")
        (await model.asked("Work.")).fails(429, "usage_limit_reached")
        (await model.asked("Work.")).says("Done.")
        assert (await alice.outcome_of(request)).text == "Done."


async def test_a_held_anycast_is_sent_whole_to_a_thread_that_never_had_it(team, model):
    await team.peer(role="coder", account_retry=600)
    alice = await team.person()
    await alice.anycasts("Work. " + "padding " * 60 + "Spare the walrus.")
    (await model.asked()).fails(401)
    await alice.hears("login")

    await alice.says("/new")
    await alice.says("Are you back?")
    (await model.asked("Are you back?")).says("Yes.")

    assert "walrus" in (await model.asked("Work.")).prompt


async def test_a_compact_that_is_held_counts_once_and_ends_the_outage(team, model):
    peer, alice = await team.peer(turns_per_hour=2), await team.person()
    await alice.says("Hello.")
    (await model.asked()).says("Hi.")

    compact = await alice.says("/compact")
    (await model.asked()).fails(401)
    await alice.sees(peer, lambda presence: presence.condition)
    (await model.asked()).says("A summary.")

    assert (await alice.outcome_of(compact)).outcome == "completed"
    await alice.sees(peer, lambda presence: presence.status == "idle" and not presence.condition)


async def test_a_limit_on_the_peers_own_model_is_the_peers_whoever_named_it(team, model):
    peer, alice = await team.peer(account_retry=600), await team.person()
    await alice.says(f"/model {model.name}")
    await alice.says("Work.")

    (await model.asked()).fails(429, "usage_limit_reached")

    await alice.sees(peer, lambda presence: presence.status == "waiting")


async def test_everyone_who_asks_during_an_outage_is_told_once(team, model):
    await team.peer(account_retry=600)
    alice, bob = await team.person(), await team.person("bob")
    first = await alice.mentions("First.")
    (await model.asked()).fails(401)
    await alice.hears("login")

    await alice.mentions("And more.")
    second = await bob.mentions("Second.")

    await eventually(lambda: alice.about(second))
    assert [heard.covers for heard in alice.heard if heard.type] == [[first.id], [second.id]]
    elsewhere = await alice.mentions("From a script.", context_id="script")
    await eventually(lambda: alice.about(elsewhere))
