"""Which of the host's own paths a command may read or write.

The nearest rule at or above a path decides. On Linux each rule is a mount, and much of this file
follows from that: a mount cannot be renamed, but the folder above it can, and a link cannot be one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.runtime.sandbox.plan import Access
from connector_codex.system.paths import links_on_the_way, outermost, real, within

Rules = dict[Path, Access]


@dataclass(frozen=True, kw_only=True)
class Reach:
    readable: Sequence[Path]
    writable: Sequence[Path]
    protected: Sequence[Path]
    """Stay as they are, even in a writable folder."""
    denied: Sequence[Path]


def rules_for(reach: Reach) -> Rules:
    """A rule may name what does not exist. There is then nothing to mount it on."""
    writable = [real(folder) for folder in reach.writable]
    readable = [path for path in map(real, reach.readable) if not within(path, writable)]
    rules: Rules = dict.fromkeys(outermost(readable), "read")
    rules |= dict.fromkeys(writable, "write")
    for path in sorted({*map(real, reach.denied)}):
        if access(rules, path) in ("read", "write"):
            rules[path] = "deny"
    for path in sorted({*map(real, reach.protected)}):
        if access(rules, path) == "write":
            rules[path] = "read"
    for path in (*reach.readable, *reach.writable, *reach.protected, *reach.denied):
        _refuse_replaceable_links(rules, path)
    return rules | dict.fromkeys(_pins(rules), "write")


def access(rules: Rules, path: Path) -> Access | None:
    return next((rules[step] for step in (path, *path.parents) if step in rules), None)


def _pins(rules: Rules) -> set[Path]:
    """Writable folders above a rule. Renaming one would carry the path out from under its rule."""
    above = {folder for path in rules for folder in path.parents}
    return {folder for folder in above if access(rules, folder) == "write"}


def _refuse_replaceable_links(rules: Rules, path: Path) -> None:
    for link in links_on_the_way(path):
        if access(rules, link.parent) == "write":
            raise SetupError(
                f"The peer relies on {path}, but a sender could replace the link {link}",
                "Use the real path instead, or put the real thing in the link's place.",
            )
