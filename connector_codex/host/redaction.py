"""Keeps the operator's secrets and paths out of what the peer writes."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from connector_codex.runtime.config.secrets import HIDDEN, SHORTEST_IN_PROSE, hidden

_FENCED = re.compile(r"(^(`{3,})[^\n`]*\n.*?^\2$)", re.DOTALL | re.MULTILINE)
_URL_SECRET = re.compile(r"(?<=://)[^/\s]{1,2000}(?=@)")
_URL_QUERY = re.compile(r"(?<=[?&])([\w.-]{1,64}=)[^&\s)]+")
_KEY = re.compile(r"(?i:(?<=bearer )|(?<=basic ))\S{8,}|\bsk-[\w*-]{4,}|[\w+=-]{32,}")
_ADDRESS = re.compile(r"\b[a-z]{1,10}://\S*[^\s.,:;)]")
_PATH = re.compile(r"""(?<![\w.~/-])/[^/\s'"]+/[^\s'"]*[^\s'".,:;)]""")


@dataclass(frozen=True)
class Redactor:
    secrets: Callable[[], Collection[str]]
    places: Mapping[Path, str]
    """The operator's folders, and what to call each."""

    def for_the_mesh(self, text: str) -> str:
        """A fenced block, such as a diff, is the scope's own and is left as it is."""
        pieces = _FENCED.split(text)
        pieces[::3] = map(self._redact, pieces[::3])
        del pieces[2::3]
        return "".join(pieces)

    def for_the_log(self, text: str) -> str:
        """A provider's words. It can quote a token that we never saw, so we go by looks too."""
        text = hidden(text, self.secrets())[:1000]
        return _KEY.sub(HIDDEN, _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_SECRET.sub(HIDDEN, text)))

    def _redact(self, text: str) -> str:
        secrets = [secret for secret in self.secrets() if len(secret) >= SHORTEST_IN_PROSE]
        text = _URL_SECRET.sub(HIDDEN, hidden(text, secrets))
        for place in sorted(self.places, key=lambda path: -len(path.parts)):
            if len(place.parts) > 1:
                name = self.places[place]
                text = re.sub(rf"(?<![\w.-]){re.escape(str(place))}(?![\w-])", name, text)
        return text


def without_paths(error: str) -> str:
    """An error of our own or of Codex's, without any path or address."""
    return _PATH.sub(HIDDEN, _ADDRESS.sub(HIDDEN, error))


def with_relative_links(answer: str, folder: Path) -> str:
    """Codex's models link to files by their full paths, which mean nothing to a reader."""
    prefix = "|".join(map(re.escape, {f"{folder}{os.sep}", f"{quote(str(folder))}/"}))
    return re.sub(rf"(\]\(<?|\[`?|\]: <?)(?:file://)?(?:{prefix})", r"\1", answer)
