"""The bytes of the files that replies in the outbox carry."""

from collections.abc import Iterable
from dataclasses import dataclass

from connector_codex.host.request import FileContent
from connector_codex.host.store.database import Database


@dataclass(frozen=True)
class ReplyFiles:
    """Each file is stored once, by its digest, however many replies name it."""

    _db: Database

    def add(self, files: Iterable[FileContent]) -> None:
        rows = ((file.sha256, file.content) for file in files)
        self._db.write_each("INSERT OR IGNORE INTO reply_files VALUES (?, ?)", rows)

    def read(self, sha256: str, start: int, size: int) -> bytes:
        """Return a part of a file, without loading the rest."""
        (row,) = self._db.one("SELECT rowid FROM reply_files WHERE sha256 = ?", sha256)
        with self._db.connection.blobopen("reply_files", "content", row, readonly=True) as blob:
            blob.seek(start)
            return blob.read(size)

    def drop_unused(self) -> None:
        """Delete the files that no reply in the outbox names."""
        self._db.write(
            """DELETE FROM reply_files
                WHERE NOT EXISTS (SELECT 1 FROM outbox WHERE instr(body, sha256))"""
        )
