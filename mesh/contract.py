"""The `agent` endpoint's contract, revision 7: its commands, and the checks on a request.

Callers carry the schemas themselves and name them by digest, so the digests here are fixed.
"""

import base64
import hashlib
import json
from collections.abc import Container
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, ValidationError

from mesh.errors import Invalid
from mesh.jetstream import Json
from mesh.tasks import log
from mesh.wire import WireModel, decode

ENDPOINT = "agent"
MAX_DEADLINE = 30_000
MAX_TEXT = 262_144
MAX_IMAGES = 16


class CommandRefused(Exception):
    """A request is refused. `error` is what its caller is sent."""

    def __init__(
        self, code: str, message: str, *details: Json, outcome: str = "not-executed"
    ) -> None:
        self.error: Json = {"code": code, "message": message, "outcome": outcome}
        if details:
            self.error["details"] = list(details)


class Arguments(WireModel, extra="forbid", strict=True):
    pass


def _from_base64(data: object) -> object:
    return base64.b64decode(data, validate=True) if isinstance(data, str) else data


class TurnImage(Arguments):
    mime_type: Literal["image/png", "image/jpeg", "image/gif", "image/webp"]
    data: Annotated[bytes, BeforeValidator(_from_base64), Field(min_length=1, repr=False)]


class TurnArguments(Arguments):
    text: str = Field(max_length=MAX_TEXT)
    images: list[TurnImage] = Field([], min_length=1, max_length=MAX_IMAGES)


class ById(Arguments):
    id: str = Field(pattern="^[a-z2-7]{26}$")


class _Choice(ById):
    digest: str = Field(pattern="^sha256:[0-9a-f]{64}$")
    option: str = Field(pattern="^[a-z0-9-]{1,32}$")
    note: str = ""
    values: dict[str, Any] = Field({})


class CommandSpec(NamedTuple):
    capability: str
    input: str
    output: str
    arguments: type[Arguments] = Arguments
    authorities: tuple[str, ...] = ("owner",)


_EITHER = ("owner", "grant")
_NOTHING = "sha256:8948b2a9ab3712be1ead1b9a1c854f68ab27a9a1f3edeb6df118929542e0e03b"
_ID = "sha256:bb07c000ec3e9bcc83704aa3223975807f3166f54419c9740547ce655d976c60"
_STATE = "sha256:068d996da24025ca1309ba7c5a40ba706ecf9b74cfc9a2b4f613c18b940f0a04"

COMMANDS = {
    "prompts": CommandSpec(
        "agent.prompts.read",
        _NOTHING,
        "sha256:096783fb82bc2358c488c75f377884db0b649a878058c9bda80dd1582d1c6ba4",
        authorities=_EITHER,
    ),
    "prompt": CommandSpec(
        "agent.prompts.read",
        _ID,
        "sha256:e77b1fe12fabca0580fd1b7efe61282cd00576d7e5b3a7683f9b48204022ff0e",
        ById,
        _EITHER,
    ),
    "prompt-answer": CommandSpec(
        "agent.prompts.answer",
        "sha256:36440ef83fe68702ba73c05597e7c37f2edb1e713d811127e2183363ad17be2f",
        "sha256:c3510715e3efd6ee47025692ff3e425b2c7b9c3de4ee25877c7659ef8074c308",
        _Choice,
        _EITHER,
    ),
    "commands": CommandSpec(
        "agent.commands.read",
        _NOTHING,
        "sha256:2e724afa8475ffedbbe17c424dae4b2760e7455a1122e0624c6a09afa174ad63",
    ),
    "command": CommandSpec(
        "agent.commands.run",
        "sha256:fdc3c27418acaaa1523b9dd09ba28fd286cf81b6a4800465c2602af1f8f30d84",
        _ID,
    ),
    "command-cancel": CommandSpec("agent.commands.run", _ID, _STATE, ById),
    "command-state": CommandSpec("agent.commands.read", _ID, _STATE, ById),
    "interrupt": CommandSpec(
        "agent.turn.interrupt",
        _NOTHING,
        "sha256:bf65a2642e114250208a88177d578566786f6fe9e25d81a5585c40dc09fafc20",
    ),
    "set-name": CommandSpec(
        "agent.profile.write",
        "sha256:e1786e14b9f948f90ccd31cae7b7b535f77a5d86e88f5ccea0030347f660e7f7",
        "sha256:ddcb51f4c8ab6ce52bbdcb6884442930f0732f0f1389c0b0211e4623a9a9fdf1",
    ),
    "turn": CommandSpec(
        "agent.turn.start",
        "sha256:c40dc1184919deca541df170031b6bef70f14789bc9e9bb978e143c762886ce9",
        _ID,
        TurnArguments,
    ),
    "usage": CommandSpec(
        "agent.usage.read",
        _NOTHING,
        "sha256:e4d103d5c1d891e72ba393aedaf676be052738bab4d2d45259d9e663ef09798a",
    ),
    "set-model": CommandSpec(
        "agent.model.write",
        "sha256:f78f89d27f44cc6808e99d6cf9d57161754a161086a08a23005b825c88167c99",
        "sha256:8eb7c916af0b935c72dca5fc15e23acbadc272b39b1eb2d88986c64998486969",
    ),
    "set-label": CommandSpec(
        "agent.profile.write",
        "sha256:6299f82742c06dcdabd59efabdd30164e12c9266eb08e7ddc9742ac8ec6643c3",
        "sha256:817afd4b086b9081d8d49cf414a7e37828667762d2c14060bd24048dd19813af",
    ),
}


@dataclass(frozen=True)
class CommandCall:
    """What a request's subject proves."""

    command: str
    authority: str
    caller: str


class _Op(WireModel, strict=True):
    endpoint: str
    command: str
    input_digest: str | None = None
    output_digest: str | None = None


class _From(WireModel, strict=True):
    id: str
    name: str


class Envelope(WireModel, strict=True):
    id: str = Field(pattern="^[A-Za-z0-9_-]{1,64}$")
    op: _Op
    kind: Literal["ephemeral"] = Field(alias="class")
    reply_expected: bool
    deadline_ms: int = Field(gt=0)
    sender: _From = Field(alias="from")
    target: Any = None
    bind: Any = None
    args: Any = None


def fields_of(body: bytes) -> Json:
    try:
        return decode(body)
    except Invalid as error:
        raise CommandRefused("internal", str(error)) from None


def envelope_of(fields: Json) -> Envelope:
    if fields.get("v") != 1 or fields["v"] is True:
        raise CommandRefused("unsupported-version", "This agent speaks version 1.")
    try:
        envelope = Envelope.from_wire(fields)
    except Invalid as error:
        raise CommandRefused("bad-request", str(error)) from None
    op = envelope.op
    if op.command != "describe" and None in (op.input_digest, op.output_digest):
        raise CommandRefused(
            "contract-mismatch", "The request needs both of its contract's digests."
        )
    return envelope


def arguments_of(envelope: Envelope, call: CommandCall, served: Container[str]) -> Arguments:
    """Check a request, in the order that the specification gives, and return its arguments."""
    op, given = envelope.op, envelope.model_fields_set
    if (op.endpoint, op.command) != (ENDPOINT, call.command):
        raise CommandRefused("op-mismatch", "`op` is not what the subject names.")
    if "target" in given:
        raise CommandRefused("target-mismatch", "No command here takes a target.")
    if envelope.sender.id != call.caller:
        raise CommandRefused(
            "sender-mismatch", "`from.id` is not the caller that the subject names."
        )
    if "bind" in given or envelope.deadline_ms > MAX_DEADLINE:
        raise CommandRefused("bad-request", f"Give no `bind`, and {MAX_DEADLINE} ms at most.")
    if call.command not in served:
        raise CommandRefused("unimplemented", "This agent does not serve that command.")
    command = COMMANDS.get(call.command)  # `describe` has no contract.
    ours = (command.input, command.output) if command else (None, None)
    if (theirs := (op.input_digest, op.output_digest)) != ours:
        shown = [digest and digest[:80] for digest in theirs]
        log.warning("mesh.contract_mismatch", command=call.command, ours=ours, theirs=shown)
        raise CommandRefused(
            "contract-mismatch", "This agent has another contract. See `describe`."
        )
    if command is None:
        if envelope.args is not None:
            raise CommandRefused("bad-request", "`describe` takes no `args`.")
        return Arguments()
    if call.authority not in command.authorities:
        raise CommandRefused("permission-denied", "Only the agent's owner may call that.")
    try:
        return command.arguments.model_validate(envelope.args, by_name=False)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, ["args", *fault["loc"]]))[:100]
        raise CommandRefused("bad-request", f"{place}: {fault['msg']}.") from None


def describe(owner: str) -> Json:
    commands = [
        {
            "name": name,
            "class": "ephemeral",
            "targeted": False,
            "authorities": command.authorities,
            "capability": command.capability,
            "inputDigest": command.input,
            "outputDigest": command.output,
        }
        for name, command in COMMANDS.items()
    ]
    document = {
        "urn": "ai.cotal.agent",
        "revision": 7,
        "attributes": [],
        "events": [],
        "commands": commands,
    }
    digest = _digest({"v": 1, "root": _digest(document), "members": []})
    cluster = {"digest": digest, "commands": list(COMMANDS), "document": document}
    descriptor = {"endpoint": ENDPOINT, "owner": owner, "protocol": {"v": 1}, "clusters": [cluster]}
    return {"public": True, "descriptor": descriptor}


def _digest(value: object) -> str:
    """Hash a value's canonical JSON. For ASCII and small integers, this is that of RFC 8785."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
