"""The JetStream calls that an agent's grants allow.

nats-py's helpers make others on the side (stream listings, unnamed consumers, keyed direct gets),
all of them denied, so the API is spoken directly.
"""

import base64
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from mesh.errors import Denied, NoResponders, NotFound, TooLarge, Unavailable
from mesh.session import BrokerSession
from mesh.subjects import Bucket
from mesh.transport import Packet
from mesh.wire import decode, encode

Json = dict[str, Any]

MESSAGE_EXCEEDS_MAXIMUM = 10054
SUBJECTS_SIZE = 16 * 1024
"""Bytes that a pull allows beyond the largest message, since it counts subjects too."""
_ACK_SUBJECT = re.compile(
    r"\$JS\.ACK\.(?:[^.]+\.[^.]+\.)?([^.]+)\.([^.]+)"
    r"\.(\d{1,20})\.(\d{1,20})\.\d+\.(\d{1,20})\.(\d{1,20})(?:\.[^.]+)?"
)


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def moment(text: str) -> datetime:
    return datetime.fromisoformat(text)


def from_sequence(sequence: int) -> Json:
    return {"deliver_policy": "by_start_sequence", "opt_start_seq": sequence}


def from_time(seconds: float) -> Json:
    start = datetime.fromtimestamp(max(seconds, 0), UTC)
    return {"deliver_policy": "by_start_time", "opt_start_time": start.isoformat()}


@dataclass(frozen=True, slots=True)
class Receipt:
    """What a consumer says about a delivery, in the subject on which it wants the verdict."""

    subject: str
    stream: str
    consumer: str
    count: int
    sequence: int
    stored_at: float
    pending: int

    @classmethod
    def of(cls, packet: Packet) -> Self | None:
        if not (match := _ACK_SUBJECT.fullmatch(packet.reply)):
            return None
        count, sequence, stored, pending = map(int, match.groups()[2:])
        return cls(packet.reply, match[1], match[2], count, sequence, stored / 1e9, pending)


async def call(session: BrokerSession, api: str, body: Json | None = None) -> Json:
    try:
        return _result(await session.request(f"$JS.API.{api}", encode(body) if body else b""))
    except NoResponders:
        raise Unavailable("The broker has no JetStream. Start it with `-js`.") from None


async def store(
    session: BrokerSession, subject: str, body: bytes, headers: dict[str, str] | None = None
) -> None:
    _result(await session.request(subject, body, headers))


def _result(answer: Packet) -> Json:
    result = decode(answer.body)
    if not (error := result.get("error")):
        return result
    if refusal := error.get("refusal"):  # A gateway answers in JetStream's place.
        raise Denied(str(refusal))
    text = f"JetStream says: {error.get('description')}."
    if error.get("err_code") == MESSAGE_EXCEEDS_MAXIMUM:
        raise TooLarge(text)
    raise NotFound(text) if error.get("code") == 404 else Unavailable(text)


async def create_consumer(session: BrokerSession, stream: str, config: Json) -> Json:
    # Grants tell consumers apart by the name and the filter, so both go in the subject.
    api = f"CONSUMER.CREATE.{stream}.{config['name']}.{config['filter_subject']}"
    return await call(session, api, {"stream_name": stream, "config": config})


async def consumer_names(session: BrokerSession, stream: str) -> list[str]:
    """List a stream's consumers, which only an open mesh allows."""
    names: list[str] = []
    while True:
        page = await call(session, f"CONSUMER.NAMES.{stream}", {"offset": len(names)})
        names += page["consumers"] or ()
        if not page["consumers"] or len(names) >= page["total"]:
            return names


async def pull(
    session: BrokerSession,
    stream: str,
    consumer: str,
    deliver: Callable[[Packet, Receipt], None],
    *,
    batch: int,
    wait: float,
) -> None:
    """Ask for `batch` messages, and pass on each as it comes, for up to `wait` seconds.

    Together they are no larger than one message can be, which bounds our memory and the time for
    which they fill the link.
    """
    left = batch
    window = {"max_bytes": session.max_payload + SUBJECTS_SIZE} if batch > 1 else {}

    def take(packet: Packet) -> bool:
        nonlocal left
        receipt = Receipt.of(packet)
        # Any member can name our inbox as the place for its own consumer's messages.
        if receipt and (receipt.stream, receipt.consumer) == (stream, consumer):
            left -= 1
            deliver(packet, receipt)
        return left == 0 or bool(packet.status and not packet.reply)

    last = await session.request_many(
        f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}",
        encode({"batch": batch, "expires": nanoseconds(wait)} | window),
        reply=session.new_inbox(),
        take=take,
        wait=wait,
    )
    if "exceeds maxbytes" in last.status.lower():
        if left == batch:  # It was stored under a higher limit.
            await pull(session, stream, consumer, deliver, batch=1, wait=wait)
    elif left and not last.status.startswith(("404", "408")):
        raise Unavailable(f"The broker ended a read of {stream}: {last.status}.")


@dataclass(frozen=True)
class BucketEntry:
    key: str
    value: bytes
    """The key's value, which is empty once the key is deleted."""
    sequence: int


async def get(session: BrokerSession, bucket: Bucket, key: str) -> BucketEntry | None:
    return await _entry(session, bucket, {"last_by_subj": bucket.subject(key)})


async def get_directly(session: BrokerSession, bucket: Bucket, key: str) -> tuple[bytes, float]:
    """A key's value, empty if it has none, and when that was stored.

    The key goes in the body, since agents are granted the bare subject alone.
    """
    query = encode({"last_by_subj": bucket.subject(key)})
    answer = await session.request(f"$JS.API.DIRECT.GET.{bucket.stream}", query)
    if answer.status.startswith("404"):
        return b"", 0
    if not (stamp := answer.headers.get("nats-time-stamp")):
        raise Unavailable(f"The broker refused a read of {bucket.stream}: {answer.status}.")
    return answer.body, moment(stamp).timestamp()


async def entries(session: BrokerSession, bucket: Bucket) -> list[BucketEntry]:
    found: list[BucketEntry] = []
    query: Json = {"seq": 1, "next_by_subj": bucket.subject(">")}
    while entry := await _entry(session, bucket, query):
        found.append(entry)
        query["seq"] = entry.sequence + 1
    return found


async def _entry(session: BrokerSession, bucket: Bucket, query: Json) -> BucketEntry | None:
    try:
        stored = (await call(session, f"STREAM.MSG.GET.{bucket.stream}", query))["message"]
    except NotFound:
        return None
    value = base64.b64decode(stored.get("data", ""))
    return BucketEntry(bucket.key(stored["subject"]), value, stored["seq"])
