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
    """Replaces the operator's secrets and folders in text that leaves the peer."""

    secrets: Callable[[], Collection[str]]
    places: Mapping[Path, str]
    """The operator's folders, and what to call each."""

    def for_the_mesh(self, text: str) -> str:
        """Redact text for senders. A fenced block, such as a diff, is the scope's own and stays."""
        pieces = _FENCED.split(text)
        pieces[::3] = map(self._redact, pieces[::3])
        del pieces[2::3]
        return "".join(pieces)

    def for_the_forge(self, text: str) -> str:
        """Redact text for a pull request, which may be public. No secret stays, even in a fence."""
        return self.for_the_mesh(hidden(text, self._secrets_in_prose()))

    def for_the_log(self, text: str) -> str:
        """Redact a provider's words. Whatever looks like a key goes too, even one we never saw."""
        text = hidden(text, self.secrets())[:1000]
        return _KEY.sub(HIDDEN, _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_SECRET.sub(HIDDEN, text)))

    def _secrets_in_prose(self) -> list[str]:
        return [secret for secret in self.secrets() if len(secret) >= SHORTEST_IN_PROSE]

    def _redact(self, text: str) -> str:
        text = _URL_SECRET.sub(HIDDEN, hidden(text, self._secrets_in_prose()))
        for place in sorted(self.places, key=lambda path: -len(path.parts)):
            if len(place.parts) > 1:
                name = self.places[place]
                text = re.sub(rf"(?<![\w.-]){re.escape(str(place))}(?![\w-])", name, text)
        return text


def without_paths(error: str) -> str:
    """Return an error's message with every path and URL hidden."""
    return _PATH.sub(HIDDEN, _ADDRESS.sub(HIDDEN, error))


def with_relative_links(answer: str, folder: Path) -> str:
    """Make an answer's links to the project's files relative. Codex's models use full paths."""
    prefix = "|".join(map(re.escape, {f"{folder}{os.sep}", f"{quote(str(folder))}/"}))
    return re.sub(rf"(\]\(<?|\[`?|\]: <?)(?:file://)?(?:{prefix})", r"\1", answer)
