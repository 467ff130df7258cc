"""The channel registry: what a space says about each channel. A channel needs no entry."""

import re
from dataclasses import dataclass

from mesh import jetstream
from mesh.errors import Invalid
from mesh.jetstream import BucketEntry, Json
from mesh.layout import DEFAULTS_KEY
from mesh.names import CHANNEL
from mesh.session import BrokerSession
from mesh.subjects import Space
from mesh.wire import decode

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class ChannelPolicy:
    replay: bool
    replay_window: float | None
    """How far back a new member's history goes, in seconds."""
    durable: bool


async def policy_for(session: BrokerSession, space: Space, channel: str) -> ChannelPolicy:
    """Read a channel's own entry over the space's defaults. A pattern has only the defaults."""
    config = _config(await jetstream.get(session, space.registry, DEFAULTS_KEY))
    if CHANNEL.fits(channel):
        config |= _config(await jetstream.get(session, space.registry, channel))
    window = re.fullmatch(r"([0-9]{1,12})([smhd])", str(config.get("replayWindow")))
    return ChannelPolicy(
        replay=config.get("replay") is not False,
        replay_window=int(window[1]) * _SECONDS[window[2]] if window else None,
        durable=config.get("deliveryClass") != "live",
    )


async def descriptions(session: BrokerSession, space: Space) -> dict[str, str | None]:
    described = {}
    for entry in await jetstream.entries(session, space.registry):
        if entry.value and CHANNEL.fits(entry.key):
            text = _config(entry).get("description")
            described[entry.key] = text[:200] if isinstance(text, str) else None
    return described


def _config(entry: BucketEntry | None) -> Json:
    try:
        fields = decode(entry.value) if entry else {}
    except Invalid:
        return {}
    return {name: value for name, value in fields.items() if value is not None}
