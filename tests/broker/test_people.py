"""Who a name means, and who is heard, as the list of people changes under a running peer."""

import pytest

import mesh
from connector_codex.broker.people import InvitedPeople, People, PeopleFile
from connector_codex.errors import SetupError
from connector_codex.host.access import AccessRules


async def test_the_peer_follows_invitations_and_removals(folder):
    file = PeopleFile(folder)
    invited = InvitedPeople(PeopleFile(folder), operator="local.own")
    listed = AccessRules(mesh.Roster(), frozenset({"Ada"}), frozenset({"ada"}), invited)
    unlisted = AccessRules(mesh.Roster(), frozenset(), frozenset({"local.a"}), invited)
    assert not listed.admits("local.a")

    async with file.changing() as people:
        for name, actor in (("ada", "a"), ("bo", "b"), ("laptop", "own")):
            people.find_or_add(name, actor)
    assert (listed.admits("local.a"), listed.admits("local.b")) == (True, False)
    assert listed.operator_principals() == unlisted.operator_principals() == {"local.a"}
    assert [listed.proves_name("local.a", name) for name in ("ada", "bo")] == [True, False]

    async with file.changing() as people:
        people.named("ada").removed_at = people.named("laptop").removed_at = 1
        assert people.find_or_add("ada", None).actor != "a"
    assert [unlisted.admits(f"local.{actor}") for actor in ("a", "b", "own")] == [False, True, True]
    assert not unlisted.is_operator("local.a")

    (folder / "mesh/people.json").write_text("{")
    assert not unlisted.admits("local.a")


async def test_names_are_saved_as_utf_8_in_any_locale(folder, monkeypatch):
    def in_latin_1(text):
        return text.encode("latin-1") if isinstance(text, str) else text

    monkeypatch.setattr("connector_codex.state.os.fsencode", in_latin_1)
    async with PeopleFile(folder).changing() as people:
        people.find_or_add("José", "a")
    assert PeopleFile(folder).read().named("José")


def test_a_principal_is_one_persons_and_a_person_has_one():
    people = People()
    ada = people.find_or_add("ada", "a")
    assert people.find_or_add("ADA", None) is people.find_or_add("\uff41da", "a") is ada
    with pytest.raises(SetupError, match="is ada's already"):
        people.find_or_add("bo", "a")
    with pytest.raises(SetupError, match="a person is one principal"):
        people.find_or_add("ada", "b")


def test_no_part_of_an_invitation_passes_for_a_whole_one():
    invitation = mesh.Invitation("a", "0" * 32, "ada", pin="pin")
    link = str(mesh.Link(mesh.Access(("127.0.0.1:1",), "main", invitation), ("general",)))
    for end in range(link.index("@") + 1, len(link)):
        with pytest.raises(mesh.Invalid):
            mesh.Link.parse(link[:end])
