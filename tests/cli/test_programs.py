"""Programs are found where their installers put them."""

import shutil
from pathlib import Path

from connector_codex.cli.commands.up import find_nats_server
from connector_codex.runtime.sandbox.toolchains import SYSTEM
from connector_codex.system.paths import within


def test_a_broker_in_usr_local_is_found_though_it_is_not_on_path(monkeypatch):
    def which(name, path):
        return f"{path}/{name}" if path == "/usr/local/bin" else None

    monkeypatch.delenv("NATS_SERVER_BIN", raising=False)
    monkeypatch.setenv("PATH", "/bin")
    monkeypatch.setattr(shutil, "which", which)
    assert find_nats_server() == Path("/usr/local/bin/nats-server")


def test_the_sandbox_opens_what_nix_has_installed():
    assert within(Path("/nix/store/hash-glibc/lib/libc.so.6"), SYSTEM)
