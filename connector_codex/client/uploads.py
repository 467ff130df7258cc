"""Reading a person's images and files, and sending them to a peer in pieces."""

import io
import secrets
import warnings
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from connector_codex.errors import SetupError
from connector_codex.protocol import (
    MAX_ATTACHED,
    Attachment,
    Piece,
    RequestOptions,
    image_type,
    over_the_limit,
    piece_size,
)
from connector_codex.text import one_line
from mesh import Address, Client, Message

Kind = Literal["image", "file"]


@dataclass(frozen=True)
class LocalFile:
    kind: Kind
    name: str
    content: bytes

    @classmethod
    def read(cls, path: Path, kind: Kind | None = None) -> Self:
        """Read a file to attach. With no `kind`, its content says whether it is an image."""
        try:
            with path.open("rb") as stream:
                content = stream.read(MAX_ATTACHED + 1)
        except OSError as error:
            raise SetupError(f"Cannot attach {path}: {error.strerror}", "Name a file.") from error
        return cls.of(one_line(path.name), content, kind)

    @classmethod
    def of(cls, name: str, content: bytes, kind: Kind | None = None) -> Self:
        file = cls(kind or ("image" if image_type(content) else "file"), name, content)
        check_limits([file])
        if file.kind == "image" and not _decodes(content):
            raise SetupError(
                f"{name} is not a whole PNG, JPEG, GIF or WebP of a size that can be shown",
                "Convert it, or send it with `ask --file`.",
            )
        return file


def check_limits(files: Sequence[LocalFile]) -> None:
    if too_much := over_the_limit([len(each.content) for each in files]):
        raise SetupError(f"Cannot attach {files[-1].name}. {too_much}")


def announced(files: Sequence[LocalFile]) -> tuple[Attachment, ...]:
    return tuple(
        Attachment(kind=e.kind, name=e.name, upload=secrets.token_hex(16), size=len(e.content))
        for e in files
    )


async def upload(
    client: Client, to: Address, attachments: Sequence[Attachment], files: Sequence[LocalFile]
) -> None:
    """Send the files in pieces by DM, ahead of the message or post that names them."""

    def carrying(upload: str, start: int, part: bytes) -> Message:
        piece = Piece(upload=upload, start=start, base64=b64encode(part).decode())
        return client.compose(to, "", extra=RequestOptions(piece=piece).as_extra())

    for attachment, file in zip(attachments, files, strict=True):
        room = client.spare(carrying(attachment.upload, MAX_ATTACHED, b""))
        size = piece_size(room)
        for start in range(0, attachment.size, size):
            part = file.content[start : start + size]
            await client.publish(carrying(attachment.upload, start, part))


def _decodes(content: bytes) -> bool:
    """Say whether an image decodes. Codex silently replaces one that does not with text."""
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
