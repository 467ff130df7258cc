"""The soak's checker. It reads subjects, JSON and files as they are, with none of our code."""

from collections import Counter, defaultdict
from itertools import pairwise

from smoke.soak.branches import NOTHING, audit_branches
from smoke.soak.evidence import ACK_WAIT, COLLEAGUE, Closing, Report, Request, scopes_in, tags_in

DEATHS = 5
"""Of Codex under one request, after which that may fail."""
ACK_TIME = 0.5
"""Seconds that an ack may need, to leave the peer and be written down by the broker."""
DEAF_TIME = 6
"""Seconds. A killed broker can forget a delivery and ignore its ack, which holds up later ones."""


def audit(evidence):
    report = Report(faults=Counter(mishap.kind for mishap in evidence.mishaps))
    requests, closings = _read_messages(evidence, report)
    last_cancel = {each.scope: each.at for each in requests if each.text == "/cancel"}
    for request in requests:
        stored = sorted(closings[request.id], key=lambda closing: closing.at)
        distinct = [*dict.fromkeys(stored)]
        report.stored_again += len(stored) - len(distinct)
        match distinct:
            case [] if request.peer is None and request.sender in evidence.removals:
                report.purged += 1
                continue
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
    committed = audit_branches(evidence, requests, closings, report) if evidence.project else ()
    _read_files(evidence, committed, report)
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
            if strays := scopes_in(text) - {audience}:
                report.problems.append(f"{id} shows {audience} the text of {strays}")
            for closed in closed_by(body):
                outcome = body["x-codex"]["outcome"]
                is_shared = len(closed_by(body)) > 1
                closings[closed].append(Closing(id, sender, audience, outcome, text, at, is_shared))
            continue
        if kind == "chat":
            scope, peer = audience, principals[body["mentions"][0]]
        else:
            scope, peer = sender, audience if kind == "inst" else None
        requests.append(Request(id, sender, scope, peer, text, at))
        if sender in evidence.removals and at > evidence.removals[sender].ended:
            report.problems.append(f"{id} got in after {sender} was revoked")
    report.requests = len(requests)
    report.through_gateway = sum(each.sender.startswith(COLLEAGUE) for each in requests)
    return requests, closings


def _flaw(request, closing, last_cancel, evidence):
    """What is wrong with this outcome for this request, if anything."""
    if closing.audience != request.scope:
        return f"of {request.scope} was answered to {closing.audience}"
    if request.peer not in (None, closing.peer):
        return "was answered by a peer that it was not for"
    removal = evidence.removals.get(request.sender)
    match closing.outcome:
        case "completed" if request.text.startswith("/"):
            return None
        case "completed":
            return None if request.text in closing.text else "was answered without being read"
        case "cancelled" | "refused" if removal and removal.began <= closing.at:
            return None
        case "refused" if request.text.startswith("/commit") and NOTHING in closing.text:
            return None  # The audit of the branches sees whether that is so.
        case "refused" if request.text.startswith("/") and "The remote" in closing.text:
            met = evidence.mishaps_of(closing.peer, request.at, closing.at)
            if any(each.kind == "hide remote" for each in met):
                return None
        case "cancelled" if last_cancel >= request.at:
            return None
        case "failed" if request.text in evidence.refused:
            return None
        case "failed":
            met = evidence.mishaps_of(closing.peer, request.at, closing.at)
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
    met = evidence.mishaps_of(closing.peer, ours, closing.at)
    return closing.is_shared and any(each.kind == "kill peer" for each in met)


def _had_lost(request, closing, evidence):
    """Whether it had gone to the other peer by then. A killed broker can do that too early."""
    given = [each for each in evidence.deliveries.get(request.id, ()) if each[0] <= closing.at]
    if not given or given[-1][1] == closing.peer:
        return False
    ours = max((at for at, peer in given if peer == closing.peer), default=0)
    met = evidence.mishaps_of(closing.peer, ours, given[-1][0])
    return not any(each.kind == "kill broker" for each in met)


def _lost_its_ack(closing, evidence):
    """Only what parts a peer from the broker can do that."""
    met = evidence.mishaps_of(closing.peer, closing.at, closing.at + ACK_TIME)
    before = evidence.mishaps_of(closing.peer, closing.at - DEAF_TIME, closing.at)
    return any(each.kind.endswith(("peer", "link", "broker")) for each in met) or any(
        each.kind == "kill broker" for each in before
    )


def _read_files(evidence, committed, report):
    missing = evidence.written.keys() - committed
    for folder in evidence.folders:
        for file in folder.glob("*.note"):
            text = file.read_text()
            report.files += 1
            missing -= tags_in(text)
            for scope in scopes_in(text):
                if f"-{scope.replace('.', '-')}-" not in folder.name:
                    report.problems.append(f"{file} holds the text of {scope}")
    if missing:
        report.problems.append(f"files were written and are gone: {sorted(missing)}")


def _parties(subject):
    match subject.split(".")[2:]:
        case ["inst", to_owner, to_actor, owner, actor]:
            return "inst", f"{owner}.{actor}", f"{to_owner}.{to_actor}"
        case ["chat" as kind, owner, actor, name] | ["svc" as kind, name, owner, actor]:
            return kind, f"{owner}.{actor}", name
