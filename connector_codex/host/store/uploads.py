"""The bytes of attachments. They come in pieces ahead of their request, and go when it closes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from connector_codex.host.request import Request
from connector_codex.host.store.database import HOUR, Database
from connector_codex.protocol import image_type

MAX_OF_A_SENDER = 100_000_000
MAX_IN_ALL = 500_000_000
"""The most bytes that may wait, for all senders together."""
LEAST_CHARGE = 10_000
"""Bytes that even the smallest piece counts for, so that the number of pieces is bounded too."""
UNCLAIMED_LIFE = HOUR


@dataclass(frozen=True)
class Uploads:
    """The pieces of attachments, by the id of their upload."""

    _db: Database

    def add(self, sender: str, upload: str, start: int, content: bytes) -> None:
        """Store a piece.

        One that there is no room for is dropped, and its request is then refused.
        """
        if not self._has_room(sender, len(content)):
            abandoned = "DELETE FROM uploads WHERE request IS NULL AND at < ?"
            self._db.write(abandoned, self._db.now() - UNCLAIMED_LIFE)
        if self._has_room(sender, len(content)):
            self._db.write(
                "INSERT OR IGNORE INTO uploads VALUES (?, ?, ?, ?, NULL, ?)",
                *(upload, start, sender, self._db.now(), content),
            )

    def is_whole(self, upload: str, size: int) -> bool:
        """Whether all the upload's pieces are here, and no request has claimed it yet."""
        query = """SELECT start, length(content) FROM uploads
            WHERE upload = ? AND request IS NULL ORDER BY start"""
        pieces = self._db.all(query, upload).fetchall()
        ends = [0, *(start + length for start, length in pieces)]
        return ends == [*(start for start, _ in pieces), size]

    def read(self, upload: str) -> Iterator[bytes]:
        """Yield the upload's pieces. No query is left open, so the caller may wait between them."""
        query = """SELECT start, content FROM uploads WHERE upload = ? AND start > ?
            ORDER BY start LIMIT 1"""
        start = -1
        while piece := self._db.one(query, upload, start):
            start, content = piece
            yield content

    def image_type(self, upload: str) -> str | None:
        return image_type(next(self.read(upload), b""))

    @contextmanager
    def claiming(self, request: Request) -> Iterator[None]:
        """Give the request its attachments, in one transaction with the block that records it."""
        with self._db.transaction():
            yield
            rows = [(request.key, part.upload) for part in request.attachments]
            self._db.write_each("UPDATE uploads SET request = ? WHERE upload = ?", rows)

    def discard(self, request: Request) -> None:
        if rows := [(part.upload,) for part in request.attachments]:
            self._db.write_each("DELETE FROM uploads WHERE upload = ? AND request IS NULL", rows)

    def _has_room(self, sender: str, size: int) -> bool:
        charge = f"max(length(content), {LEAST_CHARGE})"
        query = f"SELECT total({charge}) FILTER (WHERE sender = ?), total({charge}) FROM uploads"
        theirs, everyones = self._db.one(query, sender)
        return bool(theirs + size <= MAX_OF_A_SENDER and everyones + size <= MAX_IN_ALL)
