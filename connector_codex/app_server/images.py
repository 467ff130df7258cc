"""Images on their way to Codex and back. They are large, so neither way holds one whole."""

import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

OVERLAP = 64
"""Bytes that are enough to know an image by, should it go on in the next chunk."""

_CONTENT = re.compile(rb'("url":"data:image/[a-z]{1,8};base64,)[^"\n]+')
"""An image's data in a line of JSON. No text can match, since JSON escapes its quotes."""


@dataclass(frozen=True)
class Picture:
    media_type: str
    pieces: Iterable[bytes]
    """The image's bytes, which are read once, as Codex takes them."""

    def data_url(self) -> Iterator[bytes]:
        yield f"data:{self.media_type};base64,".encode()
        rest = b""
        for piece in self.pieces:
            content = rest + piece
            end = len(content) - len(content) % 3  # Base64 pads anything else.
            yield b64encode(content[:end])
            rest = content[end:]
        yield b64encode(rest)


def without_images(output: bytes) -> bytes:
    """Drop each image's data, and keep its type. Codex repeats it in every report of a message."""
    return _CONTENT.sub(rb"\1", output)
