"""macOS's launcher: `codex sandbox`, which builds a Seatbelt policy from a permission profile.

It cannot mount, so a copy keeps its own path, and what is denied gives an error. This has run
only on Linux, where the same command builds a bubblewrap.
"""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import tomli_w

from connector_codex.app_server import Json
from connector_codex.destinations import Destination
from connector_codex.runtime import secret_files
from connector_codex.runtime.config.binary import Binary
from connector_codex.runtime.sandbox.plan import Access, Mount, Plan
from connector_codex.system.paths import real, within
from connector_codex.system.processes import Invocation

PROFILE = "scope"

_ENTER = 'unset CODEX_HOME; [ -z "$0" ] || ulimit -f "$0"; exec "$@"'
"""This script hides the launcher's home from commands, and limits the size of their files."""


class Seatbelt:
    has_own_loopback = False
    remedy = "Run the peer outside any other sandbox."

    def __init__(self, binary: Binary, drafts: Path) -> None:
        self._binary = binary
        self._drafts = drafts
        self.executor = [str(binary.path), "exec-server", "--listen", "stdio"]

    def mount(self, source: Path, wanted_at: Path, access: Access) -> Mount:
        return Mount(source, source, access)

    @contextmanager
    def wrap(self, plan: Plan, argv: Sequence[str | Path]) -> Iterator[Invocation]:
        with tempfile.TemporaryDirectory(dir=self._drafts, ignore_cleanup_errors=True) as home:
            Path(home, "config.toml").write_text(tomli_w.dumps(self._config(plan)), "utf-8")
            blocks = "" if plan.max_file is None else str(plan.max_file // 512)
            launcher: list[str | Path] = [self._binary.path, "sandbox", "-P", PROFILE]
            yield Invocation(
                [*launcher, "-C", plan.cwd, "--", "/bin/sh", "-c", _ENTER, blocks, *argv],
                # Git gives up if it is denied the system's settings.
                {"GIT_CONFIG_NOSYSTEM": "1", **plan.env, "CODEX_HOME": home},
                cwd=Path(home),
                tethered=True,
            )

    def _config(self, plan: Plan) -> Json:
        files: Json = {":minimal": "read", str(self._binary.install): "read"}
        config = real(secret_files.SYSTEM_CONFIG)  # `:minimal` opens all of it.
        opened = [mount.source for mount in plan.mounts if mount.access != "deny"]
        if not within(config, opened):
            public = [*secret_files.public_config(config), config / "passwd", config / "group"]
            private = secret_files.private_config(config, [*public, *opened])
            files |= dict.fromkeys(map(str, private), "deny")
        for mount in plan.mounts:
            files[str(mount.source)] = mount.access
        history = plan.cwd / ".git"
        # Codex follows a link, and would open whatever place a sender had made it name.
        if files.get(str(plan.cwd)) == "write" and history.is_dir() and not history.is_symlink():
            files.setdefault(str(history), "write")  # Codex would keep it read-only.
        # On Linux a shut network also shuts the socket through which the executor starts commands.
        # A proxy that lists no host stands in for it there.
        filtered = not plan.network and (bool(plan.hosts) or sys.platform == "linux")
        network: Json = {"enabled": plan.network or filtered}
        if filtered:
            network["domains"] = {Destination.parse(each).host: "allow" for each in plan.hosts}
        return {
            # Without this Codex ignores `domains`, and opens the whole network.
            "features": {"network_proxy": filtered},
            "default_permissions": PROFILE,
            "permissions": {PROFILE: {"filesystem": files, "network": network}},
            "projects": {str(plan.cwd): {"trust_level": "untrusted"}},
            "shell_environment_policy": {"inherit": "all"},
        }
