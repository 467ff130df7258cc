"""A list, outside the journal, of the DMs that were acked before they were answered.

The broker will not deliver those again, so if the journal were lost nothing else would know of
them. The file's first line is the list, as JSON. Each further line is the key of one that has been
answered since. The file holds no message's text, and goes when its list is empty.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import structlog

from connector_codex.host.request import ReplyAddress, StoredValue
from connector_codex.state import write_whole

log = structlog.get_logger()


class AckedDm(StoredValue, frozen=True):
    sequence: int
    """Its place in the broker's stream of DMs."""
    asker: ReplyAddress


class AckedBacklog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._open: dict[str, AckedDm] = {}
        with suppress(FileNotFoundError):
            listed, *answered = path.read_bytes().decode(errors="replace").split("\n")
            try:
                dms = [*map(AckedDm.model_validate, json.loads(listed))]
            except (ValueError, TypeError):
                log.warning("backlog.damaged", path=str(path))  # The journal still has them.
                dms = []
            self._open = {dm.asker.key: dm for dm in dms}
            for key in answered:
                self._open.pop(key, None)

    def in_order(self) -> list[AckedDm]:
        return sorted(self._open.values(), key=lambda dm: dm.sequence)

    def add(self, dms: Iterable[AckedDm]) -> None:
        """List more. This returns once the list would outlast a power cut."""
        self._open |= {dm.asker.key: dm for dm in dms}
        listed = json.dumps([dm.model_dump() for dm in self._open.values()])
        write_whole(self._path, listed, durably=True)

    def remove(self, keys: Iterable[str]) -> None:
        if not (answered := [key for key in keys if self._open.pop(key, None)]):
            return
        if self._open:
            with self._path.open("a", encoding="utf-8") as file:
                file.writelines(f"\n{key}" for key in answered)
        else:
            self._path.unlink(missing_ok=True)
