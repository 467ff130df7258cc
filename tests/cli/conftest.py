import os

import pytest
import structlog

from connector_codex.cli.app import run


@pytest.fixture
def join(user, monkeypatch):
    """Runs `join` in this process up to the point of serving, and returns its settings."""
    for name in list(os.environ):
        monkeypatch.delenv(name)
    for name, value in user.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(user.workspace)

    def join(*args, **env):
        served = []

        async def serve(settings, **_):
            served.append(settings)

        with monkeypatch.context() as patch:
            patch.setattr("connector_codex.host.peer.serve", serve)
            for name, value in env.items():
                patch.setenv(name, str(value))
            with pytest.raises(SystemExit) as exit:
                run(["join", *map(str, args)])
        assert exit.value.code == (0 if served else 1)
        return served[0] if served else None

    yield join
    structlog.reset_defaults()


@pytest.fixture
def refusal(join, capsys):
    """The one line with which `join` refuses to start."""

    def refusal(*args, **env):
        assert join(*args, **env) is None
        [line] = capsys.readouterr().err.splitlines()
        assert line.startswith("[cotal-codex] ")
        return line

    return refusal
