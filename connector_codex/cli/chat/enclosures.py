"""Images and files on their way from a person's disk to a peer."""

import io
import secrets
import warnings
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from connector_codex.cli.text import one_line
from connector_codex.errors import SetupError
from connector_codex.protocol import (
    MAX_ATTACHED,
    Attachment,
    Piece,
    Wishes,
    image_type,
    over_the_limit,
)
from mesh import Address, Client, Message

PIECE = 192 * 1024
"""Bytes. The peer takes dozens of DMs at a time, so this is well under the usual limit."""

Kind = Literal["image", "file"]


@dataclass(frozen=True)
class Enclosure:
    kind: Kind
    name: str
    content: bytes

    @classmethod
    def read(cls, path: Path, kind: Kind | None = None) -> Self:
        """With no `kind`, the content decides."""
        try:
            with path.open("rb") as file:
                content = file.read(MAX_ATTACHED + 1)
        except OSError as error:
            raise SetupError(f"Cannot attach {path}: {error.strerror}", "Name a file.") from error
        return cls.of(one_line(path.name), content, kind)

    @classmethod
    def of(cls, name: str, content: bytes, kind: Kind | None = None) -> Self:
        enclosure = cls(kind or ("image" if image_type(content) else "file"), name, content)
        check_limits([enclosure])
        if enclosure.kind == "image" and not _decodes(content):
            raise SetupError(
                f"{name} is not a whole PNG, JPEG, GIF or WebP of a size that can be shown",
                "Convert it, or send it with `ask --file`.",
            )
        return enclosure


def check_limits(enclosures: Sequence[Enclosure]) -> None:
    if too_much := over_the_limit([len(each.content) for each in enclosures]):
        raise SetupError(f"Cannot attach {enclosures[-1].name}. {too_much}")


def announced(enclosures: Sequence[Enclosure]) -> tuple[Attachment, ...]:
    return tuple(
        Attachment(kind=e.kind, name=e.name, upload=secrets.token_hex(16), size=len(e.content))
        for e in enclosures
    )


async def upload(
    client: Client, to: Address, attachments: Sequence[Attachment], enclosures: Sequence[Enclosure]
) -> None:
    """The pieces go ahead of the message that names them, and by DM even for a channel's."""

    def carrying(upload: str, start: int, part: bytes) -> Message:
        piece = Piece(upload=upload, start=start, base64=b64encode(part).decode())
        return client.compose(to, "", extra=Wishes(piece=piece).as_extra())

    for attachment, enclosure in zip(attachments, enclosures, strict=True):
        room = client.spare(carrying(attachment.upload, MAX_ATTACHED, b""))
        size = min(PIECE, max(1, room // 4) * 3)
        for start in range(0, attachment.size, size):
            part = enclosure.content[start : start + size]
            await client.publish(carrying(attachment.upload, start, part))


def _decodes(content: bytes) -> bool:
    """Codex would put a line of text in the place of one that does not, and tell nobody."""
    from PIL import Image

    try:
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            Image.open(io.BytesIO(content), formats=["PNG", "JPEG", "GIF", "WEBP"]) as image,
        ):
            image.load()
    except Exception:  # Its decoders raise many kinds.
        return False
    return True
