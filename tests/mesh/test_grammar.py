"""Names, subjects and envelopes, with the specification's test vectors."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mesh
from mesh import Channel, Direct, Message, Role
from mesh.names import space_token
from mesh.subjects import Space

A, B = "u_" + "a" * 26, "u_" + "b" * 26
NKEY = "UAQGWOEVJKMIO4WXSYOTLARXYOZTCXFK67JASEH6AFFFYK6FOPSKQCAD"
MULTICAST = {
    "id": "018f1d0a-0000-7000-9000-000000000001",
    "ts": 1710000000000,
    "space": "main",
    "from": {"id": f"{A}.alice", "name": "alice", "role": "planner"},
    "channel": "team.backend",
    "mentions": ["bob"],
    "contextId": "ctx-1",
    "parts": [{"kind": "text", "text": "Can you review this?"}],
}
UNICAST = {
    "id": "018f1d0a-0000-7000-9000-000000000002",
    "ts": 1710000001000,
    "space": "main",
    "from": {"id": f"{A}.alice", "name": "alice"},
    "to": f"{B}.bob",
    "parts": [{"kind": "text", "text": "Direct note."}],
}


@pytest.mark.parametrize(
    ("subject", "address"),
    [
        (f"cotal.main.chat.{A}.alice.team.backend", Channel("team.backend")),
        (f"cotal.main.inst.{B}.bob.{A}.alice", Direct(f"{B}.bob")),
        (f"cotal.main.svc.reviewer.{A}.alice", Role("reviewer")),
    ],
)
def test_a_subject_names_its_sender_and_address(subject, address):
    assert Space("main").route(subject) == (f"{A}.alice", address)
    assert Space("main").subject(f"{A}.alice", address) == subject


@pytest.mark.parametrize(
    "subject",
    [
        f"cotal.main.ctl.manager.{A}.alice",
        f"cotal.main.chat.{A}.alice",
        f"cotal.main.chat.{NKEY}.team.backend",
        f"cotal.main.inst.{B}.bob.{A}.alice.extra",
        f"cotal.other.svc.reviewer.{A}.alice",
        "cotal.main.chat.local.alice.team.*",
    ],
)
def test_other_subjects_are_no_deliveries(subject):
    with pytest.raises(mesh.Invalid):
        Space("main").route(subject)


@pytest.mark.parametrize(
    ("sample", "address"), [(MULTICAST, Channel("team.backend")), (UNICAST, Direct(f"{B}.bob"))]
)
def test_the_sample_envelopes_are_written_as_they_were_read(sample, address):
    message = Message.from_json(json.dumps(sample))
    assert (message.address, message.text) == (address, sample["parts"][0]["text"])
    assert json.loads(message.to_json()) == sample


def test_null_is_read_as_absent_and_written_only_as_data():
    parts = [{"kind": "data", "data": None}]
    nulls = {"mentions": None, "replyTo": None, "channel": None, "parts": parts}
    assert json.loads(Message.from_wire(UNICAST | nulls).to_json()) == UNICAST | {"parts": parts}


def test_unknown_fields_and_parts_change_nothing():
    parts = [{"kind": "com.example.chart", "text": 7, "size": "XL"}, *UNICAST["parts"]]
    extra = {"x-codex": {"type": "answer"}, "reply_to": "not-the-real-field"}
    message = Message.from_wire(UNICAST | extra | {"parts": parts})
    assert (message.text, message.reply_to, message.model_extra) == ("Direct note.", None, extra)


any_text = st.text(st.characters(exclude_categories=()) | st.sampled_from('\ud800\\"\0\u2028'))
any_json = st.recursive(
    st.none() | st.integers() | any_text, lambda x: st.lists(x) | st.dictionaries(any_text, x)
)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(any_text, any_json)
def test_whatever_json_can_say_survives_being_saved_as_utf8(text, data):
    parts = [{"kind": "text", "text": text}, {"kind": "data", "data": data}]
    wire = json.dumps(UNICAST | {"id": text, "contextId": text, "parts": parts, "x": data})
    assert json.loads(Message.from_json(wire).to_json().encode()) == json.loads(wire)


@pytest.mark.parametrize(
    ("pattern", "channel", "covered"),
    [
        ("team.>", "team.a.b", True),
        ("team.>", "team", False),
        ("team.*", "team.a", True),
        ("team.*", "team.a.b", False),
        ("team.*", "team.>", False),
        ("team.a", "team.*", False),
        (">", "team.>", True),
        ("team", "Team", False),
    ],
)
def test_patterns_cover_channels_as_the_broker_has_it(pattern, channel, covered):
    assert mesh.channel_matches(pattern, channel) is covered


@pytest.mark.parametrize(
    "bad",
    [
        {"name": ""},
        {"name": " padded"},
        {"name": "a/b"},
        {"name": "two\nlines"},
        {"name": "\ud800"},
        {"name": "\N{ROCKET}" * 65},
        {"kind": "robot"},
        {"role": "code review"},
        {"actor": "with-dash"},
        {"actor": "alice\n"},
        {"lifecycle_uid": "short"},
        {"channels": ("a.>.b",)},
        {"channels": ("ops",), "may_read": ("team.>",)},
    ],
    ids=ascii,
)
def test_a_bad_member_is_refused_in_one_line(bad):
    with pytest.raises(mesh.Invalid, match=r"\A[^\n]+\Z"):
        mesh.Member(**{"name": "Ada Lovelace"} | bad)


@pytest.mark.parametrize(
    ("kind", "text"), [(Direct, "alice"), (Direct, "local.*"), (Channel, "a.>"), (Role, "a b")]
)
def test_an_address_cannot_smuggle_anything_into_a_subject(kind, text):
    with pytest.raises(mesh.Invalid):
        kind(text)


def test_a_space_is_spelled_as_upstream_spells_it():
    names = [" my space ", "a.b", "\N{ROCKET}", ""]
    assert [space_token(name) for name in names] == ["my_space", "a_b", "__", "_"]


def test_mentions_are_found_as_the_official_cli_finds_them():
    assert mesh.mentions_in("@Bob, ask @ada.l. Thanks @bob!") == ("bob", "ada.l")
    known = ["", "ada", "Ada B", "c++"]
    assert mesh.mentions_in("@ada.l @ada but @ada b. @c++ @", known) == (
        "ada.l",
        "ada",
        "ada b",
        "c++",
    )


def test_owners_and_principals_are_told_apart():
    candidates = ["local", A, "local.bob", f"{A}.bob", "acme.bob", "bob"]
    assert list(filter(mesh.is_owner, candidates)) == ["local", A]
    assert list(filter(mesh.is_principal, candidates)) == ["local.bob", f"{A}.bob"]
