"""What an invited person may do on the broker. Whatever is not listed here is forbidden.

A person is `local.ACTOR`, and may:

- get answers and deliveries only under `_INBOX_ACTOR.`, and subscribe only to that, to channels
  and to the list of those who were removed;
- send messages and write presence, under their own principal and name;
- create, read and delete consumers that bear their principal: of their own DMs, of channels and of
  presence;
- read one of their own DMs again;
- take the anycasts of a role, if their invitation names it;
- look up the streams, presence and the list of channels.

Each body is parsed and written again. A request to JetStream must have only keys that we know,
because the server would read `Deliver_Subject` as `deliver_subject`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from connector_codex.broker.gateway.protocol import Publish
from mesh import Invalid
from mesh.durable import ACK_WAIT
from mesh.jetstream import Json, nanoseconds
from mesh.names import CHANNEL_PATTERN, PRINCIPAL
from mesh.removals import REMOVALS
from mesh.subjects import Space
from mesh.wire import decode, encode

WEEK = 7 * 24 * 3600
MAX_PRESENCE = 32 * 1024
MAX_REQUEST = 8 * 1024
"""The most bytes in the body of a request to JetStream."""

_WORD = "[A-Za-z0-9_-]+"
_MESSAGE_ID = re.compile(rb"NATS/1\.0\r\nNats-Msg-Id: ([!-~]{1,256})\r\n\r\n")
_VERDICT = re.compile(rb'\+ACK|\+TERM|\+WPI|-NAK( \{"delay":[0-9]{1,18}\})?')
_Number = Annotated[int, Field(ge=0, lt=2**63)]
_Subject = Annotated[str, Field(pattern=r"^[!-~]+$")]


class Forbidden(Exception):
    """The rules do not allow this line. It is dropped, and the client is told."""


@dataclass(frozen=True)
class Store:
    """An allowed message, which a stream will keep."""

    publish: Publish


@dataclass(frozen=True)
class CreateConsumer:
    """An allowed consumer, which the gateway creates on the person's behalf."""

    stream: str
    config: Json


Allowed = Publish | Store | CreateConsumer


class _Body(BaseModel, extra="forbid", strict=True, defer_build=True):
    """The body of a request to JetStream. With no fields, it must be empty."""


class _Pull(_Body):
    batch: Annotated[int, Field(ge=1, le=256)]
    expires: Annotated[int, Field(ge=1, le=nanoseconds(60))]
    max_bytes: _Number | None = None


class _Keys(_Body):
    subjects_filter: _Subject | None = None


class _Get(_Body):
    seq: _Number | None = None
    last_by_subj: _Subject | None = None
    next_by_subj: _Subject | None = None


class _Search(_Body):
    seq: _Number
    next_by_subj: _Subject


class _Consumer(_Body):
    name: str
    durable_name: str | None = None
    filter_subject: str
    deliver_subject: str | None = None
    deliver_policy: (
        Literal["all", "last_per_subject", "by_start_sequence", "by_start_time"] | None
    ) = None
    opt_start_seq: _Number | None = None
    opt_start_time: Annotated[str, Field(pattern=r"^[0-9T:.+Z-]{20,40}$")] | None = None
    ack_policy: Literal["none", "explicit"]
    ack_wait: Annotated[_Number, Field(ge=nanoseconds(1))] | None = None
    idle_heartbeat: Annotated[_Number, Field(ge=nanoseconds(1))] | None = None
    inactive_threshold: _Number | None = None
    mem_storage: bool | None = None


class _Creation(_Body):
    stream_name: str
    config: _Consumer


class Rules:
    """The rules for one person's connection."""

    def __init__(self, space: Space, actor: str, name: str, role: str | None) -> None:
        self._actor, self._name, self._role = actor, name, role
        self._principal = f"local.{actor}"
        self._inbox = re.compile(rf"_INBOX_{actor}(\.{_WORD})+")
        self._inboxes = re.compile(rf"_INBOX_{actor}(\.{_WORD})+(\.\*)?")
        self._channels = space.channel_filter("")
        self._own_dms = f"{space.prefix}.inst.{self._principal}.>"

        me, prefix, api = rf"local\.{actor}", re.escape(space.prefix), r"\$JS\.API"
        dms, posts, tasks = space.dm_stream, space.chat_stream, space.task_stream
        presence, registry = space.presence.stream, space.registry.stream
        own = rf"{consumer_owner(actor)}[a-z0-9]{{16,32}}"
        inbox, history = rf"{dms}\.dm_{own}", rf"{posts}\.chathist_{own}"
        roster = rf"{presence}\.(roster|clock)_{own}"
        queue = rf"{tasks}\.svc_{role}" if role else "(?!)"
        create = rf"{api}\.CONSUMER\.CREATE"

        allowed: dict[str, Callable[[Publish], Allowed]] = {
            rf"{prefix}\.inst\.{PRINCIPAL.pattern}\.{me}": self._message,
            rf"{prefix}\.chat\.{me}(\.{_WORD})+": self._message,
            rf"{prefix}\.svc\.{_WORD}\.{me}": self._message,
            re.escape(space.presence.subject(self._principal)): self._presence,
            rf"\$JS\.ACK\.({inbox}|{queue})(\.[0-9]+){{5}}": _verdict,
            rf"{api}\.CONSUMER\.MSG\.NEXT\.({inbox}|{history}|{queue})": partial(_request, _Pull),
            rf"{api}\.CONSUMER\.INFO\.({inbox}|{history}|{queue})": partial(_request, _Body),
            rf"{api}\.CONSUMER\.DELETE\.({inbox}|{history})": partial(_request, _Body),
            rf"{create}\.{inbox}\.{prefix}\.inst\.{me}\.>": self._own_consumer,
            rf"{create}\.{history}\.{prefix}\.chat\.[!-~]+": self._own_consumer,
            rf"{create}\.{roster}\.\$KV\.[!-~]+": self._own_consumer,
            rf"{create}\.{queue}\.{prefix}\.svc\.{role}\.>": _role_consumer,
            rf"{api}\.INFO": partial(_request, _Body),
            # A filter on these streams would show who writes to whom.
            rf"{api}\.STREAM\.INFO\.({dms}|{posts}|{tasks})": partial(_request, _Body),
            rf"{api}\.STREAM\.INFO\.{presence}": partial(_request, _Keys),
            rf"{api}\.STREAM\.MSG\.GET\.{dms}": self._own_dm,
            rf"{api}\.STREAM\.MSG\.GET\.{registry}": partial(_request, _Get),
            rf"{api}\.DIRECT\.GET\.{presence}": partial(_request, _Get),
        }
        self._allowed = [(re.compile(subject), rebuild) for subject, rebuild in allowed.items()]

    def may_subscribe(self, subject: str) -> bool:
        if subject.startswith(self._channels):
            return CHANNEL_PATTERN.fits(subject.removeprefix(self._channels))
        return subject == REMOVALS or self._inboxes.fullmatch(subject) is not None

    def check(self, publish: Publish) -> Allowed:
        """Return what to do in place of `publish`, or raise `Forbidden`."""
        if publish.reply and not self._inbox.fullmatch(publish.reply):
            raise Forbidden
        for subject, rebuild in self._allowed:
            if subject.fullmatch(publish.subject):
                return rebuild(publish)
        raise Forbidden

    def _message(self, publish: Publish) -> Store:
        message = _json_object(publish.body)
        message["from"] = self._as_proven(message.get("from"))
        headers = b""
        if publish.headers:
            if not (id := _MESSAGE_ID.fullmatch(publish.headers)):
                raise Forbidden
            # The broker drops a message whose id it has seen, so each person has ids of their own.
            headers = b"NATS/1.0\r\nNats-Msg-Id: %b.%b\r\n\r\n" % (self._actor.encode(), id[1])
        return Store(replace(publish, headers=headers, body=encode(message)))

    def _presence(self, publish: Publish) -> Publish:
        if publish.headers or len(publish.body) > MAX_PRESENCE:
            raise Forbidden
        record = _json_object(publish.body)
        record["card"] = self._as_proven(record.get("card")) | {
            "owner": "local",
            "actor": self._actor,
        }
        return replace(publish, body=encode(record))

    def _as_proven(self, claimed: Any) -> Json:
        """Return a sender or a card with the person's own id and name, and no role but theirs."""
        if not isinstance(claimed, dict):
            raise Forbidden
        proven = claimed | {"id": self._principal, "name": self._name}
        if proven.get("role") != self._role:
            proven.pop("role", None)
        return proven

    def _own_dm(self, publish: Publish) -> Publish:
        if _known_keys(_Search, publish)["next_by_subj"] != self._own_dms:
            raise Forbidden
        return _request(_Search, publish)

    def _own_consumer(self, publish: Publish) -> CreateConsumer:
        creation = _creation(publish)
        config = creation.config
        if "deliver_subject" in config and not self._inbox.fullmatch(config["deliver_subject"]):
            raise Forbidden
        longest = nanoseconds(WEEK)
        config["inactive_threshold"] = min(config.get("inactive_threshold") or longest, longest)
        return creation


def consumer_owner(actor: str) -> str:
    """Return what follows the kind, such as `dm_`, in the name of each of a person's consumers."""
    return f"local-{actor}-"


def _role_consumer(publish: Publish) -> CreateConsumer:
    """Allow only Cotal's own config, since all holders of a role share this consumer."""
    creation = _creation(publish)
    name, subject = creation.config["name"], creation.config["filter_subject"]
    names = {"name": name, "durable_name": name, "filter_subject": subject}
    if creation.config != names | {"ack_policy": "explicit", "ack_wait": nanoseconds(ACK_WAIT)}:
        raise Forbidden
    return creation


def _creation(publish: Publish) -> CreateConsumer:
    """Read a consumer's config, which must have the stream, name and filter of the subject."""
    body = _known_keys(_Creation, publish)
    stream, config = body["stream_name"], body["config"]
    in_the_body = [stream, config["name"], config["filter_subject"]]
    if publish.subject.removeprefix("$JS.API.CONSUMER.CREATE.").split(".", 2) != in_the_body:
        raise Forbidden
    if config.get("durable_name", config["name"]) != config["name"]:
        raise Forbidden
    return CreateConsumer(stream, config)


def _verdict(publish: Publish) -> Publish:
    if publish.headers or not _VERDICT.fullmatch(publish.body):
        raise Forbidden
    return publish


def _request(kind: type[_Body], publish: Publish) -> Publish:
    body = _known_keys(kind, publish)
    return replace(publish, body=encode(body) if body else b"")


def _known_keys(kind: type[_Body], publish: Publish) -> Json:
    if publish.headers or not publish.reply or len(publish.body) > MAX_REQUEST:
        raise Forbidden
    try:
        return kind.model_validate_json(publish.body or b"{}").model_dump(exclude_none=True)
    except ValidationError:
        raise Forbidden from None


def _json_object(body: bytes) -> Json:
    try:
        return decode(body)
    except Invalid:
        raise Forbidden from None
