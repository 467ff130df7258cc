"""Requests for the tests that need no mesh."""

from connector_codex.host.request import ByMessage, ReplyAddress, Request, ScopeId, Sender, Text

SCOPE = ScopeId("dm", "local.ada")


def request(key, *, who="ada", role=None, **fields):
    sender = Sender(principal=f"local.{who}", name=who, is_agent=who == "bot")
    asker = ReplyAddress(key=key, sender=sender, route=ByMessage(id=key, role=role))
    usual = {"parts": (Text(text=key),), "sent_at": 1, "received_at": 1, "scope": SCOPE}
    return Request(asker=asker, **usual | fields)
