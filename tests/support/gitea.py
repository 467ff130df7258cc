"""A real Gitea on loopback, one for the whole run, and the people who use it."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import httpx2
import platformdirs
import pytest

from tests.support.waiting import PATIENCE

TOOLS = platformdirs.user_cache_path("cotal-codex") / "tools"
GITEA_BIN = Path(os.environ.get("GITEA_BIN") or TOOLS / "gitea/bin/gitea")
PASSWORD = "only-for-tests"

_CONFIG = """
WORK_PATH = {folder}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
[api]
MAX_RESPONSE_ITEMS = 5
[cron.update_checker]
ENABLED = false
[log]
LEVEL = Warn
"""
"""Pages are short, so that a few reviews already need several."""

_numbers = count(1)
_HTTP = httpx2.Client(
    timeout=PATIENCE, trust_env=False, verify=False, headers={"Connection": "close"}
)


@dataclass(frozen=True)
class Account:
    login: str
    token: str
    url: str

    def __call__(self, method, path, **body):
        response = _HTTP.request(
            method,
            f"{self.url}/api/v1{path}",
            json=body or None,
            headers={"Authorization": f"Bearer {self.token}"},
        )
        assert response.is_success, (method, path, response.status_code, response.text)
        return response.json() if response.content else None

    def clone_url(self, repository):
        return f"{self.url.replace('://', f'://{self.login}:{self.token}@')}/{repository}.git"


class Gitea:
    """Olga owns the repositories. Wendy and the bot may write, Rita may read, Sam is a stranger."""

    def __init__(self, url, admin_token):
        self.url = url
        self._admin = Account("root", admin_token, url)
        self.olga, self.bot, self.wendy, self.rita, self.sam = map(
            self._account, ["olga", "bot", "wendy", "rita", "sam"]
        )

    def repository(self):
        name = f"project{next(_numbers)}"
        self.olga("POST", "/user/repos", name=name, default_branch="main")
        for login, permission in {"bot": "write", "wendy": "write", "rita": "read"}.items():
            self.olga("PUT", f"/repos/olga/{name}/collaborators/{login}", permission=permission)
        return f"olga/{name}"

    def token_for(self, login, scopes=("all",)):
        return _HTTP.post(
            f"{self.url}/api/v1/users/{login}/tokens",
            json={"name": f"token{next(_numbers)}", "scopes": scopes},
            auth=(login, PASSWORD),
        ).json()["sha1"]

    def peers_token(self):
        """A token of the bot's with only the scopes that the manual names."""
        return self.token_for(
            "bot", ["write:repository", "write:issue", "read:user", "read:organization"]
        )

    def _account(self, login):
        details = {"email": f"{login}@example.invalid", "must_change_password": False}
        self._admin("POST", "/admin/users", username=login, password=PASSWORD, **details)
        return Account(login, self.token_for(login), self.url)


@contextmanager
def running_gitea():
    assert GITEA_BIN.exists(), "Run scripts/install-tools first."
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="gitea-") as name:
        folder, url = Path(name), f"http://127.0.0.1:{port}"
        (folder / "app.ini").write_text(_CONFIG.format(folder=folder, port=port))
        program, options = GITEA_BIN, {"cwd": folder}
        options["env"] = {"HOME": name, "PATH": os.environ["PATH"]}
        if os.getuid() == 0:  # Gitea will not run as root, and others cannot enter root's home.
            nobody, program = pwd.getpwnam("nobody"), shutil.copy(GITEA_BIN, folder)
            for path in (folder, folder / "app.ini"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        command = [program, "--config", folder / "app.ini"]
        subprocess.run([*command, "migrate"], check=True, capture_output=True, **options)
        admin = f"--admin --username root --password {PASSWORD} --email root@example.invalid"
        made = subprocess.check_output(
            [*command, "admin", "user", "create", "--access-token", *admin.split()],
            text=True,
            **options,
        )
        token = next(line for line in made.splitlines() if "Access token" in line).split()[-1]
        with subprocess.Popen([*command, "web"], stdout=subprocess.DEVNULL, **options) as server:
            try:
                _wait_for(url, server)
                yield Gitea(url, token)
            finally:
                server.kill()


def _wait_for(url, server):
    while server.poll() is None:
        with suppress(httpx2.TransportError):
            _HTTP.get(f"{url}/api/healthz")
            return
        time.sleep(0.1)
    raise AssertionError("Gitea ended as it started")


@pytest.fixture(scope="session")
def gitea():
    with running_gitea() as server:
        yield server
