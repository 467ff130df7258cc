"""Requests for the tests that need no mesh."""

from connector_codex.host.request import Author, ByMessage, ReplyAddress, Request, ScopeId, Text

SCOPE = ScopeId("dm", "local.ada")


def request(key, *, who="ada", role=None, **fields):
    sender = Author(principal=f"local.{who}", name=who, is_agent=who == "bot")
    asker = ReplyAddress(key=key, sender=sender, route=ByMessage(id=key, role=role))
    usual = {"parts": (Text(text=key),), "sent_at": 1, "received_at": 1, "scope": SCOPE}
    return Request(asker=asker, **usual | fields)
