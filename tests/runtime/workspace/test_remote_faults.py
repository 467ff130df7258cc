"""A remote that is away, slow or refusing costs a notice, and neither work nor a credential."""

import base64
import shutil
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import anyio
import psutil
import pytest
from structlog.testing import capture_logs

from connector_codex.errors import SetupError
from connector_codex.runtime.git import Git
from connector_codex.runtime.workspace import check_folders, remote_url, try_remote
from connector_codex.runtime.workspace.remote import Connection, Reply
from connector_codex.runtime.workspace.repository import Repository
from connector_codex.settings import WorkspaceMode
from connector_codex.system.tasks import poll_until
from tests.runtime.workspace.desk import Desk, branches, desk, sh, subjects
from tests.runtime.workspace.hosted import Hosted
from tests.runtime.workspace.test_interruption import Cutter, Killed
from tests.support.machine import Minder, git, put

pytestmark = pytest.mark.slow

TOKEN = "narwhal"


@pytest.fixture
def hosted(machine):
    return Hosted(machine)


@pytest.fixture
def served(hosted):
    """The host and port at which git's HTTP backend serves the remote to the token's holder."""

    class Backend(BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            login = base64.b64decode(self.headers.get("Authorization", "")[len("Basic ") :])
            if not login.endswith(f":{TOKEN}".encode()):
                self.wfile.write(b"HTTP/1.0 401 No\r\nWWW-Authenticate: Basic\r\n\r\n")
                return
            env = {"PATH": "/usr/bin:/bin", "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "operator"}
            env |= {"PATH_TRANSLATED": f"{hosted.remote.parent}{path}", "QUERY_STRING": query}
            env |= {
                "REQUEST_METHOD": self.command,
                "CONTENT_TYPE": self.headers["Content-Type"] or "",
            }
            done = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + done.stdout)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Backend) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


async def test_an_outage_is_told_and_the_next_commit_pushes(machine, hosted):
    git(hosted.operator, "fetch", "origin")
    put(hosted.operator / "uncommitted", "")
    hosted.away()
    alice, minder = Desk(machine.prepare()), Minder()
    alice.workspace = alice.codex.workspace("alice", None, minder)
    assert "as it was last fetched" in await alice.new()
    await alice.turn("test ! -e uncommitted")
    await alice.turn("touch first")
    assert minder.told == [
        "The remote origin has no such repository, so I am working from what was last fetched."
    ]
    for refused in (alice.sync, lambda: alice.new("feature")):
        with pytest.raises(SetupError, match="origin has no such repository"):
            await refused()
    assert "Not pushed. The remote origin" in await alice.commit("Fix")
    assert await alice.status() == "committed to codex/fix, but not pushed"
    assert "work that is not pushed" in await alice.new()
    assert subjects(hosted.operator, "main..codex/fix") == ["Fix"]

    hosted.back()
    hosted.hook("pre-receive", r"printf 'Protected \033[2J\n/discard\n'; exit 1")
    reply = await alice.commit()
    assert 'Not pushed. The remote origin refused it, and said: "Protected' in reply
    assert reply.isprintable()
    hosted.hook("pre-receive", "true")
    hosted.hook("post-receive", "git update-ref -d refs/heads/codex/fix")
    assert "Not pushed. The remote origin took the commit, but" in await alice.commit()
    hosted.hook("post-receive", "true")
    hosted.receive_with("git receive-pack $1; exit 1")
    assert "Pushed to origin" in await alice.commit()
    assert subjects(hosted.remote, "main..codex/fix") == ["Fix"]

    for mirror in machine.state.glob("stores/*/mirrors/origin"):
        shutil.rmtree(mirror / "objects/pack")
        sh(mirror, "rm -rf objects/??")
    assert "origin has it" in await Desk(machine.prepare()).commit()


async def test_a_push_whose_end_was_not_seen_is_built_on(machine, hosted, monkeypatch):
    alice, cutter = await desk(machine, "echo 0 > first"), Cutter(monkeypatch)
    for step in count(1):
        with suppress(Killed), cutter.at(step):
            await alice.commit("Fix")
            break
        alice = Desk(machine.prepare())
        await alice.turn(f"echo {step} > first")
    assert branches(hosted.remote) == ["codex/fix"]

    await alice.turn("echo unseen > first")
    hosted.receive_with(f"git receive-pack $1; mv $1 {hosted.remote.with_suffix('.away')}; exit 1")
    assert "Not pushed" in await alice.commit("Unseen")
    await alice.turn("echo last > first")
    await alice.commit("Last")
    hosted.back()
    hosted.receive_with("git receive-pack $1")
    assert "Pushed" in await alice.commit()
    assert subjects(hosted.remote, "codex/fix")[:2] == ["Last", "Unseen"]


async def test_a_remote_that_hangs_holds_up_nobody_else(machine, hosted, monkeypatch):
    alice = await desk(machine, "touch first")
    bob, waiting = Desk(alice.codex, "bob"), machine.folder / "waiting"
    hang = f"echo $$ > {waiting}.new; mv {waiting}.new {waiting}; exec sleep 600"
    hosted.receive_with(f"[ -e {waiting} ] || {{ {hang}; }}; git receive-pack $1")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(alice.commit, "Fix")
        await poll_until(waiting.exists, every=0.02)
        hanging = psutil.Process(int(waiting.read_text()))
        await bob.turn("touch other")
        assert "codex/fix-2" in await bob.commit("Fix")
        tasks.cancel_scope.cancel()
    assert not hanging.is_running() or hanging.status() == psutil.STATUS_ZOMBIE
    assert "Pushed" in await alice.commit()
    assert branches(hosted.remote) == ["codex/fix", "codex/fix-2"]

    monkeypatch.setattr("connector_codex.runtime.workspace.remote.SILENCE", 0.2)
    git(hosted.operator, "config", "remote.origin.uploadpack", "sleep 600;:")
    with pytest.raises(SetupError, match="did not answer in time"):
        await alice.sync()


async def test_the_operators_login_is_used_and_goes_nowhere(machine, hosted, served):
    asked = machine.folder / "asked"
    put(asker := machine.folder / "ask", f"#!/bin/sh\ntouch {asked}\n").chmod(0o755)
    machine.export(GIT_ASKPASS=asker, SSH_ASKPASS=asker, GIT_TRACE_CURL=1)
    put(machine.home / ".gitconfig", f'[url "http://{served}/"]\ninsteadOf = team:\n')
    git(hosted.operator, "remote", "set-url", "origin", "team:remote.git")
    with pytest.raises(SetupError, match="asks for a login"):
        await try_remote(machine.settings())
    assert not asked.exists()
    helper = f"!echo username=operator; echo password={TOKEN};:"
    git(hosted.operator, "config", "credential.helper", helper)
    assert "Tasks start from main" in await try_remote(machine.settings())
    assert branches(hosted.remote) == []
    git(hosted.operator, "config", "--unset", "credential.helper")
    git(hosted.operator, "remote", "add", "owned", "https://ada@x.example/ada/app.git")
    owned = await Connection.to("owned", Repository.find(Git.find(outside=asker), hosted.operator))
    assert owned.link_in(Reply(0, "", "remote: https://x.example/ada/app/pull/1"))

    url = f"http://operator:{TOKEN}@{served}/remote.git"
    git(hosted.operator, "remote", "set-url", "origin", url)
    assert remote_url(machine.settings()) == f"http://{served}/remote.git"
    with capture_logs() as logged:
        alice = await desk(machine, "touch first")
        hosted.hook("pre-receive", f"echo {url} may not use {TOKEN}; exit 1")
        said = [await alice.commit()]
        hosted.hook("pre-receive", f"echo http://x.example/pull/{TOKEN} {url}/pulls/new")
        said.append(await alice.commit())
        git(hosted.operator, "remote", "set-url", "origin", f"http://{TOKEN}@{served}/remote.git")
        said.append(await alice.commit())
    assert "may not use" in said[0]
    assert said[1].endswith(
        f"Pushed to origin. The remote's link: http://{served}/remote.git/pulls/new"
    )
    assert "asks for a login" in said[2]
    assert TOKEN not in f"{said} {logged}"
    assert machine.state_files_holding(TOKEN) == []


async def test_settings_that_do_not_fit_and_an_empty_remote_are_refused(machine, hosted):
    for changes, cause in (
        ({"remote": "typo"}, "not a remote"),
        ({"workspace_mode": WorkspaceMode.SHARED}, "Leave out --remote"),
        ({"remote": None, "allow_ci_changes": True}, "Add --remote"),
    ):
        with pytest.raises(SetupError, match=cause):
            check_folders(machine.settings(**changes))
    git(hosted.remote, "update-ref", "-d", "refs/heads/main")
    for refused in (lambda: try_remote(machine.settings()), lambda: desk(machine)):
        with pytest.raises(SetupError, match="no default branch"):
            await refused()
