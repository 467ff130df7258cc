"""From what a command may reach to the filesystem rules of a Codex permission profile.

The nearest rule at or above a path decides. On Linux each rule is a mount, and much of this file
follows from that: a mount cannot be renamed, but the folder above it can, and a link cannot be one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from connector_codex.runtime.faults import Fault
from connector_codex.runtime.paths import is_literal, links_on_the_way, outermost, real, within

Access = Literal["read", "write", "deny"]
Rules = dict[Path, Access]


@dataclass(frozen=True, kw_only=True)
class Reach:
    """What none of these names does not exist for a command."""

    readable: Sequence[Path]
    writable: Sequence[Path]
    protected: Sequence[Path]
    """Stay as they are, even in a writable folder, and even if they do not exist yet."""
    denied: Sequence[Path]


def rules_for(reach: Reach) -> Rules:
    writable = [real(folder) for folder in reach.writable]
    denied = sorted({real(path) for path in reach.denied})
    readable = list(_to_mount(reach.readable, writable, denied))
    rules: Rules = dict.fromkeys(outermost(readable), "read")
    rules |= dict.fromkeys(writable, "write")
    for path in denied:
        for part in _around(path, readable):
            if access(rules, part) != "deny":
                rules[part] = "deny"
    for path in sorted({*map(real, reach.protected), *denied}):
        if access(rules, path) == "write":
            rules[path] = "read"
    for path in (*reach.readable, *reach.writable, *reach.protected, *reach.denied):
        _refuse_replaceable_links(rules, path)
    for path in rules:
        _refuse_pattern(path)
    return rules | dict.fromkeys(_pins(rules), "write")


def access(rules: Rules, path: Path) -> Access | None:
    return next((rules[step] for step in (path, *path.parents) if step in rules), None)


def _to_mount(
    readable: Sequence[Path], writable: Sequence[Path], denied: Sequence[Path]
) -> Iterator[Path]:
    for path in readable:
        target = real(path)
        # Programs know the path as it was spelled, but a deny does not reach into that second view.
        hides_nothing = not any(within(secret, [target]) for secret in denied)
        spellings = {target, path} if hides_nothing and ".." not in path.parts else {target}
        yield from (spelling for spelling in spellings if not within(spelling, writable))


def _around(denied: Path, readable: Sequence[Path]) -> Iterator[Path]:
    """Deny a folder piecemeal if it holds something readable, as `~/.codex` may hold Codex.

    A `read` rule has no effect beneath a `deny`, though a `write` rule has.
    """
    inside = [path for path in readable if path != denied and within(path, [denied])]
    if not inside:
        yield denied
        return
    for child in denied.iterdir() if denied.is_dir() else ():
        if child not in inside and not child.is_symlink():
            yield from _around(child, inside)


def _pins(rules: Rules) -> set[Path]:
    """Writable folders above a rule. Renaming one would carry the path out from under its rule."""
    above = {folder for path in rules for folder in path.parents}
    return {folder for folder in above if access(rules, folder) == "write"}


def _refuse_replaceable_links(rules: Rules, path: Path) -> None:
    for link in links_on_the_way(path):
        if access(rules, link.parent) == "write":
            raise Fault(
                f"The peer relies on {path}, but a sender could replace the link {link}",
                "Use the real path instead, or put the real thing in the link's place.",
            )


def _refuse_pattern(path: Path) -> None:
    if not is_literal(path):
        raise Fault(
            f"Codex's sandbox would take {path} for a pattern",
            "Rename it, so that it has none of * ? [ ] in it.",
        )
