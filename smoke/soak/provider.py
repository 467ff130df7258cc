"""The soak's model: it names what it has read, sometimes works on files, and refuses on cue."""

import random
import time
from collections import Counter, deque

import anyio

from connector_codex.stand_in import responses
from smoke.soak.evidence import TAG
from tests.host.test_repair import refuse

PASSING = {
    "overloaded": lambda request: request.fails(503),
    "rate limit": lambda request: request.fails(429, "rate_limit_exceeded"),
    "bad request": lambda request: request.fails(400, "invalid_request_error"),
    "broken stream": lambda request: request.breaks_off("server_error"),
    "full window": lambda request: request.breaks_off("context_length_exceeded"),
    "login": lambda request: request.fails(401),
    "usage limit": lambda request: request.fails(429, "usage_limit_reached"),
}
LASTING = {
    "flagged message": {"code": "invalid_prompt", "message": "Invalid prompt: it was flagged."},
    "sealed reasoning": {"code": "invalid_encrypted_content", "message": "It is not valid."},
    "outgrown history": {"message": "the request exceeds the available context size"},
}
"""Each comes again for as long as the thread holds one item, so the thread needs healing."""
REFUSALS = (*PASSING, *LASTING)
HEALED_WITHIN = 20
"""Refusals. A turn's messages are tried one by one, so it can take many."""
WORKS = 0.05
"""The share of turns that run a command or make a patch unasked."""
NAMED = 250
"""Tags in an answer. It is more than a scope can have open."""


class Provider:
    def __init__(self, model, evidence, seed):
        self.problems = []
        self.must_work = False
        self.to_write = set()
        """Tags that get a file as soon as they are the latest."""
        self.endless = set()
        """Tags whose turn only the peer can end."""
        self._model = model
        self._evidence = evidence
        self._whims = random.Random(seed)
        self._refusals = deque()
        self._taints = deque()
        self._repeats = Counter()
        self._tainted = {}
        """The error for each text that no request may hold."""
        model.script = self._play

    def refuse(self, how, times):
        if how in LASTING:
            self._taints.append(how)
        else:
            self._refusals += [PASSING[how]] * times

    async def _play(self, request):
        """Name the latest tags in the thread, so that a leak shows in the answer as well."""
        self._model.requests.clear()
        everything = request.everything
        found = {match[0]: match["scope"] for match in TAG.finditer(everything)}
        tags = [*found][-NAMED:]
        if len(set(found.values())) > 1:
            self.problems.append(f"a model request mixes scopes: {[*found]}")
        for line in request.tool_output.splitlines():
            if line.startswith("wrote "):
                self._evidence.written.setdefault(line.removeprefix("wrote "), time.time())
        await anyio.sleep(self._whims.random() * 0.1)
        if not self.endless.isdisjoint(found):
            await anyio.sleep_forever()
        elif tainted := [text for text in self._tainted if text in everything]:
            self._refuse_again(request, tainted[0], tags)
        elif self._taints and tags and _may_work(request):
            self._taint(request, tags, self._taints.popleft())
        elif self._refusals:
            self._evidence.refused.update(tags)
            self._refusals.popleft()(request)
        elif tags and _may_work(request) and self._wants_to_work(tags[-1]):
            self._work(request, tags[-1])
        else:
            request.says(" ".join(tags))

    def _taint(self, request, tags, how):
        """A flagged message fails. The other two spoil an answer, and may cost no request."""
        word = tags[-1] if how == "flagged message" else f"spoilt{self._whims.getrandbits(64):x}"
        self._tainted[word] = LASTING[how]
        answer = responses.message(" ".join(tags))
        match how:
            case "flagged message":
                self._refuse_again(request, word, tags)
            case "sealed reasoning":
                thought = {"type": "reasoning", "id": "rs_1", "summary": []}
                request.sends(thought | {"encrypted_content": word}, answer)
            case "outgrown history":
                request.sends(responses.message(word, "commentary"), answer)

    def _refuse_again(self, request, text, tags):
        """A flagged message that a crash has left in the history costs a few others, not all."""
        self._repeats[text] += 1
        if TAG.match(text) and self._repeats[text] <= HEALED_WITHIN:
            self._evidence.refused.update(tags)
        refuse(request, (400, self._tainted[text]))

    def _wants_to_work(self, tag):
        return self.must_work or tag in self.to_write or self._whims.random() < WORKS

    def _work(self, request, tag):
        """A command also prints a note of each scope that it can see, into its thread."""
        self.to_write.discard(tag)
        name = f"{self._whims.getrandbits(64):x}.note"
        if self._whims.random() < 0.3:
            request.patches(f"*** Begin Patch\n*** Add File: {name}\n+{tag}\n*** End Patch")
        else:
            request.runs(
                f"echo '{tag}' | tee {name} ~/{name} $TMPDIR/{name} >/dev/null"
                f" && echo 'wrote {tag}'; sleep 0.1;"
                " cat *.note ~/*.note $TMPDIR/*.note | sort -ut'|' -k1,1"
            )


def _may_work(request):
    """A request for a summary may not, and a turn that has just used a tool need not."""
    return not request.wants_a_summary and not request.tool_output
