"""Framing and names: the places where a sender's text must stay text."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

import mesh
from connector_codex.host.access import AccessRules
from connector_codex.host.inbound.parsing import MessageParser
from connector_codex.host.request import IdSigner, Request, ScopeId
from connector_codex.host.scopes import prompt

ANY_TEXT = st.text(st.characters() | st.sampled_from("[]\n\r\v\f\x1c\x85\u2028\u2029\ud800"))


@settings(derandomize=True, database=None, deadline=None)
@given(name=ANY_TEXT, role=ANY_TEXT, text=ANY_TEXT)
def test_no_text_can_forge_a_sender(name, role, text):
    parts = [{"kind": "text", "text": text}, {"kind": "data", "data": text}]
    sender = {"id": "local.eve", "name": name, "role": role}
    message = mesh.Message.from_wire({"id": "1", "from": sender, "parts": parts})

    delivery = mesh.Delivery(message, "local.eve", mesh.Direct("local.us"), "inbox")
    request = MessageParser("us", AccessRules(mesh.Roster(), (), ()), lambda: 0).request(
        delivery, None
    )

    entry = prompt.entry(Request.from_json(request.to_json()))

    first, *rest = entry.encode().decode().splitlines()
    who = re.fullmatch(r"\[DM from ([^][]*)\] .*", first)[1]
    assert who.startswith(prompt.label(name))
    assert len(entry) <= request.size + 300
    assert all(line.startswith("  ") for line in rest)


def test_scopes_that_look_alike_get_their_own_folders():
    scopes = ["channel:a.b", "channel:a-b", "channel:A-B", *(f"dm:{'x' * 99}{n}" for n in "12")]
    slugs = {ScopeId.parse(scope).slug.lower() for scope in scopes}
    assert len(slugs) == len(scopes)
    assert all(re.fullmatch(r"[a-z0-9-]{1,70}", slug) for slug in slugs)


def test_nobody_without_the_secret_can_work_out_a_reply_id():
    assert (
        IdSigner("ours").sign("key")
        == IdSigner("ours").sign("key")
        != IdSigner("theirs").sign("key")
    )
