"""What the work on a request has cost and changed, for the last line of its answer."""

from dataclasses import dataclass, field
from itertools import accumulate

import anyio

from connector_codex.host.request import well_formed
from connector_codex.protocol import Summary

MAX_NAMES = 20_000
"""Characters of file names in a summary."""


@dataclass
class Labour:
    """It runs on through the retries of the request that began it."""

    key: str
    began: float = field(default_factory=anyio.current_time)
    tokens: int = 0
    files: set[str] = field(default_factory=set)

    def summary(self) -> Summary:
        # A patch outside the project, such as in the sandbox's /tmp, has a full path.
        names = sorted(well_formed(name) for name in self.files if not name.startswith("/"))
        fitting = sum(size <= MAX_NAMES for size in accumulate(map(len, names)))
        return Summary(
            seconds=round(anyio.current_time() - self.began, 1),
            tokens=self.tokens,
            files=tuple(names[:fitting]),
            more_files=len(names) - fitting,
        )
