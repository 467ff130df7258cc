"""Mangled lines, through the gateway's parser and rules. FUZZ_SEED and FUZZ_ROUNDS vary the run."""

import json
import os
import random
import re
from collections import Counter
from contextlib import suppress

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from connector_codex.broker.gateway.protocol import (
    ProtocolError,
    Publish,
    Subscribe,
    read_command,
    read_login,
)
from connector_codex.broker.gateway.rules import CreateConsumer, Forbidden, Rules, Store
from mesh.subjects import Space
from tests.broker.hosting import ALLOWED, FORBIDDEN, TO_EVE

SEED, ROUNDS = int(os.environ.get("FUZZ_SEED", 1)), int(os.environ.get("FUZZ_ROUNDS", 20_000))
SPLICES = [
    *(bytes([byte]) for byte in b' \t\r\n\0\xff.*>"\\{}[]-09'),
    *b"ada eve local. _INBOX_ada $JS.API. \\ud800 1e999 null \xd9\xa1".split(),
    *(b"", b"\r\n", b"\r\nSUB > 1\r\n", b"9" * 5000, b"[" * 2000),
]


class Chunks:
    """Bytes that arrive in pieces of random sizes."""

    def __init__(self, data, rng):
        self.data, self.rng = data, rng

    async def receive(self, max_bytes=None):
        if not self.data:
            raise anyio.EndOfStream
        size = self.rng.choice([1, 7, 100, 65536])
        chunk, self.data = self.data[:size], self.data[size:]
        return chunk


def mangled(data, rng):
    for _ in range(rng.randint(0, 3)):
        start = rng.randrange(len(data) + 1)
        data = data[:start] + rng.choice(SPLICES) + data[start + rng.choice([0, 0, 1, 3]) :]
    return data


def mangled_line(lines, rng):
    """Half of them get sizes that fit again, or few would get past the parser."""
    line, _, rest = rng.choice(lines).partition(b"\r\n")
    if rng.random() < 0.5 or not line.startswith(b"PUB"):
        return mangled(line + b"\r\n" + rest, rng)
    parts = [line.rpartition(b" ")[0], rest.removesuffix(b"\r\n")]
    which = rng.randrange(2)
    parts[which] = mangled(parts[which], rng)
    return b"%b %d\r\n%b\r\n" % (parts[0], len(parts[1]), parts[1])


def check_harmless(allowed):
    """Judge what would be sent as the broker would read it, with none of the gateway's code."""
    if isinstance(allowed, CreateConsumer):
        assert allowed.config.get("deliver_subject", "_INBOX_eve.").startswith("_INBOX_eve.")
        filters = {"DM_main": TO_EVE, "TASK_main": "cotal.main.svc.review.>"}
        assert allowed.config["filter_subject"] == filters[allowed.stream]
        return
    line, _, rest = bytes(allowed.publish if isinstance(allowed, Store) else allowed).partition(
        b"\n"
    )
    verb, subject, *others = line.decode("ascii").split()
    sizes = [int(others.pop()) for _ in range(2 if verb == "HPUB" else 1)]
    assert len(rest) == sizes[0] + 2
    assert [reply.split(".")[0] for reply in others] in ([], ["_INBOX_eve"])
    headers, body = rest[: sum(sizes[1:])], rest[sum(sizes[1:]) :]
    assert re.fullmatch(rb"(NATS/1.0\r\nNats-Msg-Id: eve\.\S+\r\n\r\n)?", headers)
    match subject.split("."):
        case ["cotal", "main", _, *_]:
            assert Space("main").route(subject).sender == "local.eve"
            assert json.loads(body)["from"]["name"] == "eve"
        case ["$KV", "cotal_presence_main", "local", "eve"]:
            assert json.loads(body)["card"]["name"] == "eve"
        case ["$JS", "ACK", _, name, *_] | ["$JS", "API", "CONSUMER", *_, name]:
            assert name == "svc_review" or name.startswith("dm_local-eve-")
        case ["$JS", "API", "STREAM", "INFO", "DM_main"]:
            assert body == b"\r\n"
        case ["$JS", "API", "STREAM", "MSG", "GET", "DM_main"]:
            assert json.loads(body) | {"seq": 1} == {"seq": 1, "next_by_subj": TO_EVE}
        case _:
            assert subject == "$JS.API.DIRECT.GET.KV_cotal_presence_main"


async def test_whatever_comes_in_is_refused_or_harmless():
    rng, rules = random.Random(SEED), Rules(Space("main"), "eve", "eve", "review")
    lines = [*ALLOWED * 4, *(line for line in FORBIDDEN.values() if len(line) < 1000)]
    outcomes = Counter()
    for _ in range(ROUNDS):
        stream = BufferedByteReceiveStream(Chunks(mangled_line(lines, rng), rng))
        try:
            command = await read_command(stream, 2**16)
            again = BufferedByteReceiveStream(Chunks(bytes(command), rng))
            assert await read_command(again, 2**16) == command
            if isinstance(command, Publish):
                check_harmless(rules.check(command))
            elif isinstance(command, Subscribe) and rules.may_subscribe(command.subject):
                assert command.subject.startswith(("_INBOX_eve.", "cotal.main.chat."))
                assert len(bytes(command).split()) == 3
            outcomes["passed"] += 1
        except (ProtocolError, Forbidden, anyio.IncompleteRead) as error:
            outcomes[type(error)] += 1
    assert min(outcomes[each] for each in ("passed", ProtocolError, Forbidden)) > ROUNDS / 10


async def test_a_login_is_two_ascii_texts_or_a_protocol_error():
    rng, logins = random.Random(SEED), []
    for _ in range(ROUNDS // 4):
        line = mangled(b'CONNECT {"user":"eve","pass":"a.b","verbose":false}\r\n', rng)
        with suppress(ProtocolError, anyio.IncompleteRead):
            logins.append(await read_login(BufferedByteReceiveStream(Chunks(line, rng))))
    assert len({*logins}) > 10
    assert all((user + password).isascii() for user, password in logins)
