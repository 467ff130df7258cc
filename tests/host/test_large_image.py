"""An image passes through the peer in pieces, on its way to Codex and in Codex's reports of it."""

import re
from base64 import b64encode
from pathlib import Path

from connector_codex.app_server import Picture
from tests.host.test_request_options import uploaded, wishing
from tests.support.peer import answering
from tests.support.pictures import images_in, png

PIECE = 500_001


def test_pieces_of_any_length_make_one_url():
    url = b"".join(Picture("image/gif", [b"w", b"alru", b"", b"s tusks"]).data_url())
    assert url == b"data:image/gif;base64," + b64encode(b"walrus tusks")


def peak_of(peer):
    status = Path(f"/proc/{peer.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * 1024


async def test_the_peer_never_holds_a_whole_image(team, model):
    peer, alice, image = await team.process(), await team.person(), png() + bytes(19_400_000)
    model.script = answering("Seen.")
    await alice.outcome_of(await alice.says("Hello."))
    for start in range(0, len(image), PIECE):
        attachment = await uploaded(alice, image[start : start + PIECE], start=start)
        await alice.catches_up()
    before = peak_of(peer)

    ask = await alice.says("Look.", **wishing(attachments=[attachment | {"size": len(image)}]))

    assert (await alice.outcome_of(ask)).text == "Seen."
    assert len(images_in(model.requests[-1])) == 1
    assert peak_of(peer) - before < len(image) / 2
