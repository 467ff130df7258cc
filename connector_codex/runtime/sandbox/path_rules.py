"""Which of the host's own paths a command may read or write.

The nearest rule at or above a path decides, and a path with no rule above it does not exist for a
command. On Linux each rule is a mount. No rule lies inside a writable folder, because a command
could rename the folder above it, or create the path before there was anything to mount on.
"""

from collections.abc import Sequence
from pathlib import Path

from connector_codex.runtime.sandbox.plan import Access
from connector_codex.settings import CodexSettings
from connector_codex.system.paths import outermost, overlaps, real, within

Rules = dict[Path, Access]


def rules_for(
    *, readable: Sequence[Path], writable: Sequence[Path], denied: Sequence[Path]
) -> Rules:
    """Write the rules by real paths. The caller sees to it that nothing denied is writable."""
    writable = outermost(map(real, writable))
    readable = outermost(path for path in map(real, readable) if not within(path, writable))
    rules: Rules = dict.fromkeys(readable, "read")
    rules |= dict.fromkeys(writable, "write")
    for path in sorted({*map(real, denied)}):
        if access(rules, path) == "read":
            rules[path] = "deny"
    return rules


def is_named(path: Path, settings: CodexSettings) -> bool:
    """Whether `--allow-read` or `--allow-write` opens the path, or something in it."""
    return overlaps(real(path), [*map(real, (*settings.allow_read, *settings.allow_write))])


def access(rules: Rules, path: Path) -> Access | None:
    return next((rules[step] for step in (path, *path.parents) if step in rules), None)
