"""Receiving the files that come with a peer's replies, and saving them.

The bytes of a reply's files come ahead of it, in DMs. Each piece is written at its place in one
file for that request, so it can be acked at once, and can come twice, or to two commands. The reply
then lists each file's size and digest, by which it is cut out and checked.
"""

import hashlib
import re
import time
from base64 import b64decode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath

import anyio

from connector_codex.client.history import ChatHistory
from connector_codex.client.questions import mark_of
from connector_codex.folders import label
from connector_codex.protocol import MAX_ATTACHED, ReplyFile, ReplyMark, RequestOptions
from connector_codex.system.tasks import Signal
from connector_codex.text import one_line
from mesh import Channel, Client, Delivery, Direct, MeshError

PIECES_KEPT = 24 * 3600
"""Seconds for which received bytes are kept, for `ask --last` or a chat that opens later."""
PIECE_TIMEOUT = 30
"""Seconds to wait for the next piece, once a post has overtaken the DMs with its files."""
MAX_NAME = 200
"""The most bytes in a saved file's name, before any number is added."""


@dataclass(frozen=True)
class Download:
    """One of a reply's files, and what became of it."""

    file: ReplyFile
    saved_as: Path | None = None
    problem: str | None = None

    def __str__(self) -> str:
        path = one_line(self.file.path)
        if self.saved_as:
            return f"Saved {path} as {self.saved_as}"
        return f"{path} was not saved: {self.problem}. /get PATH fetches it again."


class Downloads:
    def __init__(self, history: ChatHistory, principal: str) -> None:
        self._history = history
        self._principal = principal
        self._folder = history.folder / "pieces"
        self._arrivals = Signal()
        for old in self._folder.glob("*"):
            with suppress(OSError):
                if old.stat().st_mtime < time.time() - PIECES_KEPT:
                    old.unlink()

    def keep_piece(self, delivery: Delivery, *, is_reply: bool) -> bool:
        """Return whether the delivery is a piece. It is kept if we sent the request that it names.

        One that cannot be written shows later, as a file that did not arrive whole.
        """
        if (piece := mark_of(delivery.message).piece) is None:
            return False
        is_ours = is_reply and mark_of(delivery.message).covers == (piece.upload,)
        if is_ours or self._asked_for_files(piece.upload):
            with suppress(OSError, ValueError):
                self._folder.mkdir(parents=True, exist_ok=True)
                content = b64decode(piece.base64, validate=True)
                path = self._folder / label("", delivery.sender, piece.upload)
                path.touch(0o600)
                with path.open("r+b") as stream:
                    stream.seek(piece.start)
                    stream.write(content[: MAX_ATTACHED - piece.start])
            self._arrivals.fire()
        return True

    def is_for_us(self, reply: Delivery) -> bool:
        """Say whether a reply covers a message from this machine that asked for its files."""
        return any(map(self._asked_for_files, mark_of(reply.message).covers))

    async def save(self, reply: Delivery, folder: Path) -> list[Download]:
        """Save the reply's files in the folder, each under a name that nothing there has."""
        files = mark_of(reply.message).files or ()
        size = sum(file.size for file in files)
        is_a_post = isinstance(reply.address, Channel)
        while is_a_post and not any(_size_of(each) >= size for each in self._sources(reply)):
            with anyio.move_on_after(PIECE_TIMEOUT) as waiting:
                await self._arrivals.wait()
            if waiting.cancelled_caught:
                break
        return await anyio.to_thread.run_sync(lambda: [*self._save_each(reply, folder)])

    async def confirm(self, client: Client, reply: Delivery, saved: Sequence[Download]) -> None:
        """Send a receipt if all was saved. Without one, `up` keeps the pieces for a week."""
        ours = tuple(filter(self._asked_for_files, mark_of(reply.message).covers))
        if ours and not any(each.problem for each in saved):
            options = RequestOptions(received=ours)
            receipt = client.compose(Direct(reply.sender), "", extra=options.as_extra())
            with suppress(MeshError):
                await client.publish(receipt, now_or_never=True)

    def _save_each(self, reply: Delivery, folder: Path) -> Iterator[Download]:
        start = 0
        for file in mark_of(reply.message).files or ():
            found = (_part_of(source, start, file.size) for source in self._sources(reply))
            whole = (each for each in found if hashlib.sha256(each).hexdigest() == file.sha256)
            try:
                if (content := next(whole, None)) is None:
                    yield Download(file, problem="it did not arrive whole")
                else:
                    yield Download(file, write_new(folder, safe_name(file.path), content))
            except OSError as error:
                yield Download(file, problem=f"cannot write in {folder}: {error.strerror}")
            start += file.size

    def _sources(self, reply: Delivery) -> list[Path]:
        return [self._folder / label("", reply.sender, id) for id in mark_of(reply.message).covers]

    def _asked_for_files(self, message_id: str) -> bool:
        sent = self._history.find(self._principal, message_id)
        options = RequestOptions.of(sent) if sent else None
        return options is not None and options.files == "content"


def not_fetched(mark: ReplyMark) -> str:
    """Name the files of a reply whose bytes were not sent to this command."""
    paths = one_line(", ".join(file.path for file in mark.files or ()))
    return f"Files with that answer: {paths}. /get PATH, in its conversation, fetches one."


def safe_name(path: str) -> str:
    """Return the last part of a sender's path, as a name that is not hidden and is no option."""
    name = PurePosixPath(re.sub(r"[^\w.+-]+", "_", re.split(r"[/\\]", path)[-1]) or "file")
    suffix = name.suffix if len(name.suffix) <= 16 else ""
    stem = re.sub(r"^[.-]|^$", "_", str(name).removesuffix(suffix))
    return stem.encode()[: MAX_NAME - len(suffix.encode())].decode(errors="ignore") + suffix


def write_new(folder: Path, name: str, content: bytes) -> Path:
    """Write a file under the name, or that with a number. One with the same content is reused."""
    folder.mkdir(parents=True, exist_ok=True)
    stem, dot, suffixes = name.partition(".")
    for number in count(1):
        path = folder / (name if number == 1 else f"{stem}-{number}{dot}{suffixes}")
        try:
            stream = path.open("xb")
        except FileExistsError:
            is_plain = path.is_file() and not path.is_symlink()
            if is_plain and _part_of(path, 0, len(content) + 1) == content:
                break
            continue
        try:
            with stream:
                stream.write(content)
        except OSError:
            path.unlink()  # Half a file must not pass for the whole.
            raise
        break
    return path


def _size_of(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _part_of(path: Path, start: int, size: int) -> bytes:
    with suppress(OSError), path.open("rb") as stream:
        stream.seek(start)
        return stream.read(size)
    return b""
