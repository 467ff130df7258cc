"""The files that go with a reply."""

from base64 import b64decode

import pytest

from connector_codex.host.outbound.routes import MeshSender
from connector_codex.host.scopes.answers import Link, links_in
from connector_codex.host.store.database import open_database
from connector_codex.protocol import RequestOptions
from connector_codex.runtime import Workspace
from connector_codex.state import StateFolder
from tests.support.peer import answering, hang

TAKES_FILES = RequestOptions(files="content").as_extra()


@pytest.mark.parametrize(
    ("answer", "links"),
    [
        ("![shot](/tmp/a.png) and [again](/tmp/a.png)", [Link("/tmp/a.png")]),
        ("[a](<my é.pdf>) [b](my%20é.pdf) [c](f(1).txt)", [Link("my é.pdf"), Link("f(1).txt")]),
        (
            "[a](app.py:12:3) [b](./r.md:1) [c](x#L2-L4)",
            [Link("r.md"), Link("app.py", True), Link("x", True)],
        ),
        (
            "[a](file:///tmp/a) [b](sandbox:/tmp/b) [c]\n\n[c]: c#top",
            [*map(Link, ["/tmp/a", "/tmp/b", "c"])],
        ),
        ("[a](https://example.invalid/a) [b](mailto:a@b) [c](#top) [d](//host/a)", []),
        ("`[a](a)`\n\n```\ncalls[0](b)\n```", []),
    ],
)
def test_links_name_files(answer, links):
    assert links_in(answer) == links


def uploaded(person, request):
    pieces = (heard.mark.get("piece") for heard in person.about(request))
    return b"".join(b64decode(piece["base64"]) for piece in pieces if piece)


async def test_files_survive_a_stop_before_they_are_read_and_one_before_they_are_sent(
    team, model, monkeypatch
):
    peer, alice = await team.peer(), await team.person()
    request = await alice.says("Report.", extra=TAKES_FILES)
    (await model.asked()).runs("seq 100000 > a.txt; echo b > /tmp/b; truncate -s 20M big")
    with monkeypatch.context() as patch:
        reached = hang(patch, Workspace, "read_file")
        (await model.asked()).says("[a](a.txt) [big](big) [gone](gone) [b](/tmp/b) [here](.)")
        await reached.wait()
        await peer.stop()
    with monkeypatch.context() as patch:
        reached = hang(patch, MeshSender, "_upload")
        await peer.start()
        await reached.wait()
        await peer.stop()
    [made] = peer.files_named("a.txt")
    content = made.read_bytes()
    made.unlink()

    await peer.start()

    answer = await alice.outcome_of(request)
    assert [file["path"] for file in answer.mark["files"]] == ["a.txt", "/tmp/b"]
    assert uploaded(alice, request) == content + b"b\n"
    assert (await alice.hears("Not sent")).text == (
        "Not sent: big (a message takes at most 10 attachments, of 20 MB in all); "
        "gone (there is no such file)."
    )
    assert len(model.requests) == 2
    await peer.has_settled_all()
    with open_database(StateFolder(peer.state_dir).journal, read_only=True) as db:
        assert db.one("SELECT count(*) FROM reply_files") == (0,)


async def test_a_linked_file_is_sent_although_the_scope_has_run_no_command(team, model):
    (team.workspace / "guide.md").write_text("walrus")
    await team.peer()
    alice, model.script = await team.person(), answering("Read [the guide](guide.md).")
    await alice.outcome_of(request := await alice.says("Where do I start?", extra=TAKES_FILES))
    assert uploaded(alice, request) == b"walrus"


async def test_another_client_is_told_what_it_missed_and_a_cut_diff_is_no_success(team, model):
    await team.peer()
    alice = await team.person()
    request = await alice.says("Report.")
    (await model.asked()).runs("seq 100000 > a.txt; echo b > b.py")
    (await model.asked()).says("See [it](a.txt), made by [this](b.py:7).")

    assert "cannot receive the linked files: a.txt. " in (await alice.outcome_of(request)).text
    assert uploaded(alice, request) == b""
    refused = await alice.outcome_of(await alice.says("/get a.txt"))
    assert (refused.outcome, "cannot receive files" in refused.text) == ("refused", True)
    cut = await alice.outcome_of(await alice.says("/diff"))
    assert (cut.outcome, "/get --patch" in cut.text) == ("refused", True)
    assert (await alice.outcome_of(await alice.says("/diff b.py"))).outcome == "completed"
