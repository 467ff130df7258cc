"""What the soak has seen, and what its checker makes of that."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

TAG = re.compile(r"<(?P<scope>[\w.]+)\|\d+>")
"""Each request's text, which names the scope that it belongs to."""
UNCOMMITTED = "The operator has not committed this."
COLLEAGUE = "local.colleague"
"""How the principal of each person with an invitation begins."""
ACK_WAIT = 2
"""Seconds. An anycast that a kill has cut waits this long, and upstream's 60 would be slow."""


@dataclass(frozen=True)
class Mishap:
    kind: str
    peers: tuple
    began: float
    ended: float


@dataclass
class Evidence:
    peers: dict = field(default_factory=dict)
    """Names by principal."""
    messages: list = field(default_factory=list)
    """Every subject and body of the space."""
    mishaps: list = field(default_factory=list)
    deliveries: dict = field(default_factory=dict)
    """For each anycast, when the broker gave it to whom, in order."""
    refused: set = field(default_factory=set)
    """The tags that were unanswered in a model request that the provider refused."""
    written: dict = field(default_factory=dict)
    """The tags that a tool said it had written to a file, and when it first said so."""
    folders: list = field(default_factory=list)
    """Each scope's copy, HOME and /tmp."""
    removals: dict = field(default_factory=dict)
    """For each colleague who was revoked, when that began and when it was done."""
    project: Path | None = None
    remote: Path | None = None
    """A bare repository that keeps a reflog."""
    pushers: set = field(default_factory=set)
    """The peers that have `--remote`."""

    def mishaps_of(self, peer, since, until):
        ours = (each for each in self.mishaps if peer in each.peers)
        return [each for each in ours if each.began <= until and each.ended >= since]


@dataclass
class Report:
    requests: int = 0
    outcomes: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    files: int = 0
    commits: Counter = field(default_factory=Counter)
    """What the replies to `/commit` said."""
    branches: Counter = field(default_factory=Counter)
    through_gateway: int = 0
    """Requests from colleagues."""
    purged: int = 0
    """Anycasts that went with their sender's invitation."""
    stored_again: int = 0
    """Outcomes that the broker holds more than once, under one id and with one text."""
    answered_by_both: int = 0
    """Anycasts whose first peer was struck between its outcome and its ack."""
    given_to_both: int = 0
    """Anycasts that the broker gave to a second peer while the first still had them by right."""
    unanswered: list = field(default_factory=list)
    problems: list = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    id: str
    sender: str
    scope: str
    peer: str | None
    """None for an anycast."""
    text: str
    at: float


@dataclass(frozen=True)
class Closing:
    id: str
    peer: str
    audience: str
    outcome: str
    text: str
    at: float = field(compare=False)
    """When the peer wrote it."""
    is_shared: bool = field(compare=False)
    """Whether it closes other requests too."""


def tags_in(text):
    return {match[0] for match in TAG.finditer(text)}


def scopes_in(text):
    return {match["scope"] for match in TAG.finditer(text)}
