"""The soak's checker. It reads subjects and JSON as the broker has them, with none of our code."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

TAG = re.compile(r"<(?P<scope>[\w.]+)\|\d+>")
"""Each request's text, which names the scope that it belongs to."""


@dataclass
class Report:
    requests: int = 0
    outcomes: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    stored_again: int = 0
    """Outcomes that the broker holds more than once, under one id and with one text."""
    unanswered: list = field(default_factory=list)
    problems: list = field(default_factory=list)


def audit(peer, stored):
    """`stored` is every (subject, body) of the space."""
    report, requests, closings = Report(), {}, defaultdict(list)
    for subject, body in stored:
        sender, audience = _parties(subject)
        text = body["parts"][0]["text"]
        if sender != peer:
            requests[body["id"]] = (audience if ".chat." in subject else sender, text)
            continue
        if strays := {match["scope"] for match in TAG.finditer(text)} - {audience}:
            report.problems.append(f"{body['id']} shows {audience} the text of {strays}")
        mark = body["x-codex"]
        for id in mark["covers"] if "outcome" in mark else ():
            closings[id].append((body["id"], audience, mark["outcome"], text))

    report.requests = len(requests)
    for id, (scope, asked) in requests.items():
        match [*set(closings[id])]:
            case []:
                report.unanswered.append(id)
            case [(_, audience, outcome, text)]:
                report.outcomes[outcome] += 1
                report.stored_again += len(closings[id]) - 1
                if audience != scope:
                    report.problems.append(f"{id} of {scope} was answered to {audience}")
                if outcome == "completed" and asked not in text:
                    report.problems.append(f"{id} was answered without being read")
            case several:
                report.problems.append(f"{id} has several outcomes: {several}")
    return report


def _parties(subject):
    match subject.split(".")[2:]:
        case ["inst", to_owner, to_actor, owner, actor]:
            return f"{owner}.{actor}", f"{to_owner}.{to_actor}"
        case ["chat", owner, actor, channel] | ["svc", channel, owner, actor]:
            return f"{owner}.{actor}", channel
