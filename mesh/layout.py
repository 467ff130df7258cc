"""A space's streams and buckets, which members create for themselves on an open mesh.

Official clients send these creates again when they connect, and the server refuses one that
differs from what it has. So the configs are upstream's exactly, and nothing is ever updated.
"""

from mesh import jetstream
from mesh.access import Access
from mesh.connection import Connection
from mesh.errors import NoResponders, NotFound
from mesh.jetstream import Json, nanoseconds
from mesh.login import login_for
from mesh.session import BrokerSession
from mesh.subjects import Bucket, Space
from mesh.wire import encode

PRESENCE_TTL = 6
DEFAULTS_KEY = "=defaults"


def stream_configs(space: Space) -> dict[str, Json]:
    def stream(name: str, subject: str, **differences: object) -> Json:
        base = {"retention": "limits", "storage": "file", "discard": "old", "num_replicas": 1}
        return {"name": name, "subjects": [subject], **base, **differences}

    def bucket(bucket: Bucket, **differences: object) -> Json:
        keyed = {"max_msgs_per_subject": 1, "allow_rollup_hdrs": True, "allow_direct": True}
        return stream(bucket.stream, bucket.subject(">"), discard="new", **keyed, **differences)

    prefix, token = space.prefix, space.token
    readable = {"max_msgs_per_subject": 1000, "allow_direct": True}
    copies = {"max_msgs_per_subject": 1000, "duplicate_window": nanoseconds(2 * 3600)}
    configs = [
        stream(space.chat_stream, f"{prefix}.chat.>", **readable),
        stream(space.dm_stream, f"{prefix}.inst.>"),
        stream(space.task_stream, f"{prefix}.svc.>", retention="workqueue"),
        stream(f"INBOX_{token}", f"{prefix}.dinbox.>", **copies),
        stream(space.backstop_stream, f"{prefix}.dlv.>", **copies),
        stream(f"EVP_{token}", f"{prefix}.evp.>", **readable),
        bucket(space.presence, storage="memory", max_age=nanoseconds(PRESENCE_TTL)),
        bucket(space.registry),
    ]
    return {config["name"]: config for config in configs}


async def stream_info(connection: Connection, session: BrokerSession, stream: str) -> Json:
    """Look a stream up. On an open mesh a missing one is created."""
    try:
        return await jetstream.call(session, f"STREAM.INFO.{stream}")
    except NotFound:
        if connection.access.authenticated:
            raise NotFound(f"The broker has no stream {stream}. Run `cotal up` there.") from None
    config = stream_configs(connection.space)[stream]
    return await jetstream.call(session, f"STREAM.CREATE.{stream}", config)


async def create_space(access: Access) -> str:
    """Give an open broker all that a space needs, keeping what it has. Returns its version."""
    connection = Connection(access, login_for(access, "setup"))
    async with connection.opened():
        session, space = connection.latest, connection.space
        for stream in stream_configs(space):
            await stream_info(connection, session, stream)
        if await jetstream.get(session, space.registry, DEFAULTS_KEY) is None:
            defaults = encode({"deliveryClass": "live"})
            await jetstream.store(session, space.registry.subject(DEFAULTS_KEY), defaults)
        return ".".join(map(str, session.server_version))


async def store(
    connection: Connection, stream: str, subject: str, body: bytes, headers: dict[str, str]
) -> None:
    """Publish to `stream`, even if the broker came back without it."""
    async with connection.session_for_size(len(body)) as session:
        try:
            await jetstream.store(session, subject, body, headers)
        except NoResponders:
            if connection.access.authenticated:
                raise
            await stream_info(connection, session, stream)
            await jetstream.store(session, subject, body, headers)
