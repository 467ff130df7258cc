"""A sender's conversations, and a channel's topics."""

from connector_codex.protocol import ReplyMark, RequestOptions
from tests.support.machine import git, repository
from tests.support.peer import answering


def named(conversation):
    return {"extra": RequestOptions(conversation=conversation).as_extra()}


async def test_two_topics_of_a_channel_have_a_turn_and_a_branch_each(team, model):
    repo = repository(team.workspace)
    await team.peer()
    alice, bob = await team.person(), await team.person("bob")
    hers = await alice.mentions("Fix the login.", **named("login"))
    first = await model.asked("Fix the login.")
    his = await bob.mentions("Write the docs.", **named("docs"))
    (second := await model.asked("Write the docs.")).runs("echo docs > docs.md")
    (await model.asked()).says("Written.")
    await bob.outcome_of(his)
    first.runs("echo login > login.py")
    (await model.asked()).says("Fixed.")
    await alice.outcome_of(hers)

    done = await bob.outcome_of(await bob.mentions("/commit Docs", **named("docs")))

    assert "login" not in second.prompt
    assert git(repo, "diff", "--name-only", "main", done.mark["branch"]) == "docs.md"
    await bob.outcome_of(await bob.says("/model gpt-5.5", **named("private")))
    assert (await bob.outcome_of(await bob.mentions("/list"))).text.splitlines() == [
        'docs · "Write the docs." · codex/docs · committed · just now',
        'login · "Fix the login." · uncommitted · just now',
    ]


async def test_a_sender_lists_only_their_own_and_hears_of_a_mistyped_name(team, model):
    async def run(person, text, **fields):
        return await person.outcome_of(await person.says(text, **fields))

    await team.peer()
    alice, bob = await team.person(), await team.person("bob")
    model.script = answering("Noted.")
    for text in ("A walrus.", "/new", "A seal.", "More."):
        await run(alice, text, **named("issue-12"))

    listed = await run(alice, "/list", **named("issue-12"))
    assert listed.text == 'issue-12 (this one) · "A seal." · no changes · just now'
    assert "no conversation" in (await run(bob, "/list")).text
    from_a_model = ReplyMark(type="message", origin="elsewhere").as_extra()
    assert "no conversation" in (await run(alice, "/list", extra=from_a_model)).text
    slip = await run(alice, "/list isue-12")
    assert (slip.outcome, slip.text.endswith("Did you mean issue-12?")) == ("refused", True)
    for name in ("issue-13", "isssue-12"):
        await run(alice, "/diff", **named(name))
    warnings = [heard.text for heard in alice.heard if "starts a new" in heard.text]
    assert warnings == ["This starts a new conversation, isssue-12. Did you mean issue-12?"]
    await run(alice, "A puffin.", **named("api"))
    assert (await run(alice, "/list aip")).text.endswith("Did you mean api?")
