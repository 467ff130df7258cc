"""The operator's secrets that lie in the project, and that no copy gets."""

import pytest

from connector_codex.runtime import secret_files
from tests.runtime.workspace.desk import Desk, changes, contents, desk, sh
from tests.runtime.workspace.test_copy import EVERY_OBJECT
from tests.support.machine import link, names_in, put, repository

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nCANARY\n"


def holds_canary(alice):
    files = contents(alice.copy, without=[".git"]).values()
    return any(b"CANARY" in each for each in files if each) or "CANARY" in alice.sh(EVERY_OBJECT)


@pytest.mark.parametrize(
    "path",
    ["id_ed25519.pub", "key.py", "keys/index.js", "credentials/store.go", "env", "a.envoy.yaml"],
)
def test_code_with_a_name_like_a_secrets_is_not_one(path):
    assert not secret_files.is_secret(path)


async def test_credentials_stay_out_unless_they_are_committed_or_named(machine):
    repo = repository(machine.workspace, {"tests/fixture.key": "as committed", "app.py": ""})
    for name in (
        *("id_ed25519", "tls/Server.KEY", "prod.env", ".netrc", ".aws/credentials", ".npmrc"),
        *(".aws/sso/cache/a.json", "infra/terraform.tfstate.backup", "tests/fixture.key"),
        *("certs/.env", ".venv/pip.conf", ".venv/.ssh/id_rsa", "node_modules/a/.npmrc"),
        ".mvn/local-settings.xml",
    ):
        put(repo / name, "CANARY")
    for name in ("deploy", ".venv/deploy.pem"):
        put(repo / name, KEY)
    put(repo / ".venv/bin/activate", "export API_TOKEN=CANARY")
    put(repo / "node_modules/.package-lock.json", '"https://ada:CANARY@packages.test/a.tgz"')
    put(repo / "project-1234.json", f'{{"private_key": "{KEY}"}}')
    wanted = ["new.py", "named.key", "certs/a.pem", ".venv/lib/certifi/cacert.pem", ".venv/.npmrc"]
    wanted += ["node_modules/credentials/index.js", ".venv/bin/activate.fish"]
    for name in (*wanted, "later"):
        put(repo / name, "given")
    alice = await desk(machine, include=(repo / "named.key", repo / "certs", repo / ".venv/.npmrc"))
    assert not holds_canary(alice)
    assert alice.read("tests/fixture.key") == "as committed"
    assert [alice.read(name) for name in wanted] == ["given"] * len(wanted)
    put(repo / "later", KEY)
    await alice.turn()
    assert not holds_canary(alice)


@pytest.mark.parametrize(
    ("is_watching", "switch"),
    [
        (True, ": > .gitignore"),
        (False, "git switch -q old; touch -d tomorrow local.cfg"),
        (False, "git branch -m main trunk; git switch -q old"),
    ],
    ids=["seen ignored", "the default branch ignores it", "the last branch ignores it"],
)
async def test_an_ignored_file_stays_out_when_its_rule_goes(machine, is_watching, switch):
    repo = repository(machine.workspace, {"web/app.py": ""})
    sh(repo, "git branch old; printf 'local.cfg\\n/web/data/\\n' > .gitignore")
    sh(repo, "git add .; git commit -qm Ignore")
    for name in ("local.cfg", "web/data/rows"):
        put(repo / name, "CANARY")
    if is_watching:
        await desk(machine)
    sh(repo, f"{switch}; echo work > web/new.py")
    bob = Desk(machine.prepare(), "bob")
    await bob.turn()
    assert not holds_canary(bob)
    assert bob.read("web/new.py") == "work\n"
    sh(repo, "echo meant > local.cfg; git add local.cfg")
    await bob.turn()
    assert bob.read("local.cfg") == "meant\n"


async def test_git_crypts_files_come_encrypted_and_stay_whole(machine):
    repo = repository(machine.workspace, {".gitattributes": "vault/* filter=git-crypt\n"})
    put(repo / "vault/db", "CANARY")
    link(repo / "AGENTS.md", "vault/db")
    sh(repo, "git-crypt init; git add .; git commit -qm Encrypt; echo CANARY > vault/new")
    alice = await desk(machine)
    assert (alice.copy / "vault/db").read_bytes().startswith(b"\0GITCRYPT")
    assert "CANARY" not in await alice.workspace.instructions()
    put(repo / ".gitattributes", "")
    await alice.turn("echo a > a")
    assert not holds_canary(alice)
    await alice.commit()
    assert changes(repo, "codex/work") == ["A\ta"]


async def test_generated_code_comes_along_and_ignored_settings_do_not(machine):
    rules = "*.lock\n_version.py\n*.so\n*_pb2.py\nlocal_*\ngen/\n*.g.dart\ngo.work\n*.jar\n"
    repo = repository(machine.workspace, {".gitignore": rules, "pkg/slow.py": ""})
    generated = ["Cargo.lock", "_version.py", "api_pb2.py", "fast.cpython-311.so", "gen/a/b.pb.go"]
    for name in (*generated, "local_settings.py", "slow.cpython-311.so", "env.g.dart"):
        put(repo / "pkg" / name)
    put(repo / "gen/tokens.py")
    put(repo / "go.work", "use ./pkg // See https://go.test/work")
    put(repo / "pkg/go.work", "use (\n\t.\n\t../../elsewhere\n)")
    put(repo / ".mvn/wrapper/maven-wrapper.jar")
    alice = await desk(machine)
    assert names_in(alice.copy) == [".git", ".gitignore", ".mvn", "go.work", "pkg"]
    assert names_in(alice.copy / "pkg") == [*generated[:4], "gen", "slow.py"]
    assert await alice.diff() == "No changes."
