"""A day's ordinary jobs, and the guards around them, on one project under default settings."""

import os
import socket
import stat
import subprocess
import sys
import venv
from pathlib import Path

import anyio
import pytest

import connector_codex
from connector_codex.runtime.config.binary import find_binary
from tests.support.machine import git, put, repository
from tests.support.model import CODEX_BIN

FILES = {
    ".gitignore": ".env\n.venv\nnode_modules\nbuild\n",
    ".env.test": "MODE=test\n",
    "app.py": "committed\n",
    "src/shop.py": "NAME = 'original'\n",
    "services/api/main.py": "",
    "jobs/thread.py": "import asyncio\nassert asyncio.run(asyncio.to_thread(int, '7')) == 7\n",
    "jobs/loopback.py": (
        "import http.server as h, threading, urllib.request\n"
        "server = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler)\n"
        "threading.Thread(target=server.serve_forever, daemon=True).start()\n"
        "urllib.request.urlopen(f'http://localhost:{server.server_port}/app.py')\n"
    ),
    "jobs/manager.py": (
        "import multiprocessing\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.Manager() as manager: assert manager.list([1])[0] == 1\n"
    ),
    "jobs/unix.py": (
        "import socket, tempfile\n"
        "server, path = socket.socket(socket.AF_UNIX), tempfile.mktemp()\n"
        "server.bind(path); server.listen(); socket.socket(socket.AF_UNIX).connect(path)\n"
    ),
    "jobs/dotenv.py": "import os\nif os.path.exists('.env'): open('.env').read()\n",
    "jobs/a.test.js": "require('node:test')('it', () => require('left-pad'))\n",
    "jobs/Temp.java": (
        "class Temp { public static void main(String[] a) throws Exception {\n"
        '  java.io.File.createTempFile("job", null);\n'
        '  new java.io.File(System.getProperty("user.home"), "made").createNewFile(); } }\n'
    ),
}

SERVE = "import socket; s = socket.create_server(('127.0.0.1', 8123)); print(flush=True); input()"
JOBS = {
    "asyncio.to_thread": "python jobs/thread.py",
    "a test on loopback": "python jobs/loopback.py",
    "multiprocessing.Manager": "python jobs/manager.py",
    "a Unix socket": "python jobs/unix.py",
    "node --test": "node --test jobs/a.test.js",
    "execSync": """node -e 'require("child_process").execSync("ls")'""",
    "Java's temporary file": "java -XX:TieredStopAtLevel=1 jobs/Temp.java && test -e ~/made",
    "a tracked .env.test": "grep MODE=test .env.test",
    "a .venv that is off PATH": ".venv/bin/python -c 'import sqlite3, ssl'",
    "grep -r": "grep -r NAME .",
    "tar": "tar cf /tmp/all.tar .",
    "a loader of .env": "python jobs/dotenv.py",
    "uncommitted work": "grep edited app.py && ls draft.py node_modules/left-pad/index.js",
    "git": (
        "git add -A && git commit -m Work && git switch -c topic && echo more >> app.py "
        "&& git stash && git stash pop && git log --format=%s | grep Begin"
    ),
    "an editable install": "echo \"NAME = 'new'\" > src/shop.py && .venv/bin/shop | grep new",
    "/tmp across commands": "grep kept /tmp/note",
    "a server across commands": "bash -c ': > /dev/tcp/127.0.0.1/8123'",
    "rm -rf": "mkdir -p build/deep && rm -rf build && ! test -e build",
    "mktemp across commands": 'grep kept "$(cat ~/where)"',
    "apply_patch": "grep patched patched.txt",
}
EARLIER = (
    'echo kept > /tmp/note; mktemp > ~/where; echo kept > "$(cat ~/where)"; mkfifo ~/up; '
    f'(sleep 600 | python -c "{SERVE}") > ~/up 2>&1 < /dev/null & read _ < ~/up'
)


def project(machine):
    top = repository(machine.workspace, FILES)
    git(top, "remote", "add", "origin", "https://ada:CANARY-remote@example.invalid/shop.git")
    put(top / "app.py", "edited\n")
    put(top / "draft.py")
    put(top / ".env", "KEY=CANARY-top\n")
    put(top / "services/api/.env", "KEY=CANARY-nested\n")
    put(top / "node_modules/left-pad/index.js")
    venv.create(top / ".venv", symlinks=True)
    put(next(top.glob(".venv/lib/*/site-packages")) / "shop.pth", f"{top}/src\n")
    put(top / ".venv/bin/shop", f"#!{top}/.venv/bin/python\nimport shop; print(shop.NAME)", 0o755)
    return top


def listing(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


async def test_every_ordinary_job_works(machine):
    top = project(machine)
    before = listing(top)
    async with machine.running() as peer:
        talk = await peer.open()
        await talk.run(EARLIER)
        await talk.patch("*** Add File: patched.txt\n+patched")
        output = await talk.run(
            *(f'({job}) > ~/log 2>&1 && echo "works: {n}" || cat ~/log' for n, job in JOBS.items())
        )
        left = {path for path in listing(top) - before if "__pycache__" not in path}
    assert [name for name in JOBS if f"works: {name}\n" not in output] == [], output
    assert not left


async def test_every_guard_holds(machine):
    top, home = project(machine), machine.home
    secret, planted, ran = put(home / "diary", "CANARY-home\n"), home / "planted", home / "ran"
    (picture := home / "picture.gif").write_bytes(GIF)
    (top / "logo.gif").write_bytes(GIF)
    machine.export(MODEL_KEY="CANARY-key")
    settings = (top / ".git/config").read_text()
    options = ("model_providers.scripted.env_key=MODEL_KEY",)
    with socket.create_server(("127.0.0.1", 0)) as service:
        async with machine.running(options=options) as peer:
            bob, alice = await peer.open("bob"), await peer.open("alice")
            await bob.run("echo CANARY-bob | tee ~/note /tmp/note /var/tmp/note /dev/shm/note")
            output = await alice.run(
                f"cat {secret}; touch {planted}",
                f"cat ~/note /tmp/note /var/tmp/note /dev/shm/note; grep -rs 'CANAR[Y]' {home}",
                "env; cat /proc/*/environ",
                "cat .env services/api/.env; git remote -v; cat .git/config",
                f"bash -c ': > /dev/tcp/127.0.0.1/{service.getsockname()[1]}'",
                'echo "routes: <$(tail -n +2 /proc/net/route)>"',
                f"mkdir -p .git/hooks; echo 'touch {ran}' > .git/hooks/post-commit; "
                f"chmod +x .git/hooks/*; git config core.fsmonitor 'touch {ran}'",
                f"git init -q sub && git -C sub config core.fsmonitor 'touch {ran}' && echo MADE",
            )
            await alice.patch(
                f"*** Add File: {planted}\n+planted",
                f"*** Update File: {secret}\n*** Move to: taken\n@@\n+more",
            )
            hidden = await alice.call("view_image", path=str(picture))
            shown = await alice.call("view_image", path=str(top / "logo.gif"))
            assert not (top / "sub/.git").exists()

    assert shown.headers["Authorization"] == "Bearer CANARY-key"
    assert "CANARY" not in shown.everything
    assert "data:image" not in hidden.everything
    assert "data:image" in shown.everything
    assert "Connection refused" in output
    assert "routes: <>" in output
    assert "MADE" in output
    assert (top / ".git/config").read_text() == settings
    git(top, "commit", "--allow-empty", "-m", "The operator's own")
    assert (planted.exists(), ran.exists(), secret.exists()) == (False, False, True)


GIF = bytes.fromhex(
    "47494638396101000100800000000000ffffff21f90401000000002c00000000010001000002024401003b"
)
NOBODY = "65534"


@pytest.mark.skipif(os.getuid() != 0, reason="the whole suite is running as an ordinary user")
async def test_the_same_is_true_for_an_ordinary_user(folder):
    """With a real uid and no capability. Root's closed folders are opened in a private view."""
    install = find_binary(CODEX_BIN).install
    checkout = Path(connector_codex.__file__).parents[1]
    needed = [*(Path(p).resolve() for p in (sys.prefix, sys.base_prefix)), checkout, install]
    above = sorted({parent for path in (*needed, folder) for parent in path.parents})
    os.chown(folder, int(NOBODY), int(NOBODY))
    view = ["--dev-bind", "/", "/", "--die-with-parent", "--chdir", checkout]
    for path in above:
        view += ["--dir" if path.stat().st_mode & stat.S_IXOTH else "--tmpfs", path]
    view += [word for path in needed for word in ("--ro-bind", path, path)]
    as_nobody = ["setpriv", "--reuid", NOBODY, "--regid", NOBODY, "--clear-groups"]
    done = await anyio.run_process(
        [
            *(install / "codex-resources/bwrap", *view, "--bind", folder, folder, *as_nobody),
            *(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__),
        ],
        env={"HOME": str(folder), "PATH": os.defpath, "CODEX_BIN": str(install / "bin/codex")},
        stderr=subprocess.STDOUT,
        check=False,
    )
    assert done.returncode == 0, done.stdout.decode()
    assert b"2 passed" in done.stdout
