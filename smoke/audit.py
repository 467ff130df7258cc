"""The soak's checker. It reads subjects, JSON and files as they are, with none of our code."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

TAG = re.compile(r"<(?P<scope>[\w.]+)\|\d+>")
"""Each request's text, which names the scope that it belongs to."""
ACK_WAIT = 2
"""Seconds. An anycast that a kill has cut waits this long, and upstream's 60 would be slow."""
DEATHS = 5
"""Of Codex under one request, after which that may fail."""
ACK_TIME = 0.5
"""Seconds that an ack may need, to leave the peer and be written down by the broker."""
DEAF_TIME = 6
"""Seconds. A killed broker can forget a delivery and ignore its ack, which holds up later ones."""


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
    written: set = field(default_factory=set)
    """The tags that a tool said it had written to a file."""
    folders: list = field(default_factory=list)
    """Each scope's copy, HOME and /tmp."""


@dataclass
class Report:
    requests: int = 0
    outcomes: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    files: int = 0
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


def audit(evidence):
    report = Report(faults=Counter(mishap.kind for mishap in evidence.mishaps))
    requests, closings = _read_messages(evidence, report)
    last_cancel = {each.scope: each.at for each in requests if each.text == "/cancel"}
    for request in requests:
        stored = sorted(closings[request.id], key=lambda closing: closing.at)
        distinct = [*dict.fromkeys(stored)]
        report.stored_again += len(stored) - len(distinct)
        match distinct:
            case []:
                report.unanswered.append(request.id)
                continue
            case [first, second] if first.peer != second.peer and _given_twice(request, evidence):
                report.given_to_both += 1
            case [first, second] if _could_not_know(request, first, second, evidence):
                report.answered_by_both += 1
            case [_, _, *_]:
                told = [(each.peer, each.outcome, each.at) for each in distinct]
                report.problems.append(f"{request.id} has several outcomes: {told}")
        report.outcomes[distinct[0].outcome] += 1
        for closing in distinct:
            if flaw := _flaw(request, closing, last_cancel.get(request.scope, 0), evidence):
                report.problems.append(f"{request.id} {flaw}: {closing.text[:200]}")
    _read_files(evidence, report)
    return report


def closed_by(body):
    mark = body.get("x-codex", {})
    return mark["covers"] if "outcome" in mark else ()


def _read_messages(evidence, report):
    requests, closings = [], defaultdict(list)
    principals = {name: principal for principal, name in evidence.peers.items()}
    for subject, body in evidence.messages:
        kind, sender, audience = _parties(subject)
        id, text, at = body["id"], body["parts"][0]["text"], body["ts"] / 1000
        if sender in evidence.peers:
            if strays := _scopes_in(text) - {audience}:
                report.problems.append(f"{id} shows {audience} the text of {strays}")
            for closed in closed_by(body):
                outcome = body["x-codex"]["outcome"]
                is_shared = len(closed_by(body)) > 1
                closings[closed].append(Closing(id, sender, audience, outcome, text, at, is_shared))
        elif kind == "chat":
            requests.append(Request(id, audience, principals[body["mentions"][0]], text, at))
        else:
            requests.append(Request(id, sender, audience if kind == "inst" else None, text, at))
    report.requests = len(requests)
    return requests, closings


def _flaw(request, closing, last_cancel, evidence):
    """What is wrong with this outcome for this request, if anything."""
    if closing.audience != request.scope:
        return f"of {request.scope} was answered to {closing.audience}"
    if request.peer not in (None, closing.peer):
        return "was answered by a peer that it was not for"
    match closing.outcome:
        case "completed":
            return None if request.text in closing.text else "was answered without being read"
        case "cancelled" if last_cancel >= request.at:
            return None
        case "failed" if request.text in evidence.refused:
            return None
        case "failed":
            met = _mishaps(evidence, closing.peer, request.at, closing.at)
            if sum(each.kind in ("kill codex", "kill peer") for each in met) >= DEATHS:
                return None
    return f"was {closing.outcome} for no reason"


def _given_twice(request, evidence):
    """Server 2.9 does that after it has offered some other anycast to a peer that is gone."""
    return any(
        one != other and later - at < 0.9 * ACK_WAIT
        for (at, one), (later, other) in pairwise(evidence.deliveries.get(request.id, ()))
    )


def _could_not_know(request, first, second, evidence):
    """Whether two peers each answered an anycast that they had every reason to think theirs."""
    if first.peer == second.peer:
        return False
    if any(_went_with_others(request, each, evidence) for each in (first, second)):
        return True
    had_lost = any(_had_lost(request, each, evidence) for each in (first, second))
    return _lost_its_ack(first, evidence) and not had_lost


def _went_with_others(request, closing, evidence):
    """After a kill a reply goes out whole, since it may have been published that way before."""
    given = evidence.deliveries.get(request.id, ())
    ours = max((at for at, peer in given if peer == closing.peer and at <= closing.at), default=0)
    met = _mishaps(evidence, closing.peer, ours, closing.at)
    return closing.is_shared and any(each.kind == "kill peer" for each in met)


def _had_lost(request, closing, evidence):
    """Whether it had gone to the other peer by then. A killed broker can do that too early."""
    given = [each for each in evidence.deliveries.get(request.id, ()) if each[0] <= closing.at]
    if not given or given[-1][1] == closing.peer:
        return False
    ours = max((at for at, peer in given if peer == closing.peer), default=0)
    met = _mishaps(evidence, closing.peer, ours, given[-1][0])
    return not any(each.kind == "kill broker" for each in met)


def _lost_its_ack(closing, evidence):
    """Only what parts a peer from the broker can do that."""
    met = _mishaps(evidence, closing.peer, closing.at, closing.at + ACK_TIME)
    before = _mishaps(evidence, closing.peer, closing.at - DEAF_TIME, closing.at)
    return any(each.kind.endswith(("peer", "link", "broker")) for each in met) or any(
        each.kind == "kill broker" for each in before
    )


def _mishaps(evidence, peer, since, until):
    ours = (each for each in evidence.mishaps if peer in each.peers)
    return [each for each in ours if each.began <= until and each.ended >= since]


def _read_files(evidence, report):
    missing = set(evidence.written)
    for folder in evidence.folders:
        for file in folder.glob("*.note"):
            text = file.read_text()
            report.files += 1
            missing -= {match[0] for match in TAG.finditer(text)}
            for scope in _scopes_in(text):
                if f"-{scope.replace('.', '-')}-" not in folder.name:
                    report.problems.append(f"{file} holds the text of {scope}")
    if missing:
        report.problems.append(f"files were written and are gone: {sorted(missing)}")


def _scopes_in(text):
    return {match["scope"] for match in TAG.finditer(text)}


def _parties(subject):
    match subject.split(".")[2:]:
        case ["inst", to_owner, to_actor, owner, actor]:
            return "inst", f"{owner}.{actor}", f"{to_owner}.{to_actor}"
        case ["chat" as kind, owner, actor, name] | ["svc" as kind, name, owner, actor]:
            return kind, f"{owner}.{actor}", name
