"""A scope's HOME, which has the operator's path, and what of the operator's shows in it."""

import os
from base64 import urlsafe_b64encode
from hashlib import sha256
from pathlib import Path

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime import diagnose
from connector_codex.runtime.sandbox import policy
from tests.runtime.sandbox.apart import apart
from tests.support.machine import link, names_in, program, put, repository

CRATE = ".cargo/registry/src/crate"


def without_overlays(machine):
    async def why_not(folder):
        return "not here"

    machine.monkeypatch.setattr(policy, "why_no_overlays", why_not)


@pytest.fixture
def home(machine):
    """That of an operator whose project uses cargo, and not Go."""
    repository(machine.workspace, {"services/api/Cargo.toml": ""})
    put(machine.home / CRATE, "the crate;")
    for name in (".cargo/credentials.toml", "go/pkg/mod/private", ".cache/other/token"):
        put(machine.home / name, "CANARY")
    return machine.home


@apart
async def test_views_are_private_and_writable_and_keep_what_the_scope_had(machine, home):
    program(home / ".local/bin/theirs", "echo 'their tool;'")
    put(home / ".cache/ms-playwright/chromium/chrome", "the browser;")
    machine.put_on_path(home / ".local/bin")
    own = machine.state / "scratch/alice"
    program(own / ".local/bin/earlier", "cat /home/sandbox/notes")
    put(own / "notes", "from before;")
    link(own / ".cargo", outside := put(home / "outside/registry/a", "CANARY").parents[1])
    async with machine.running(caches=True, allow_hosts=("files.test",)) as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        hers = await alice.run(
            f'echo "<$HOME>"; theirs; earlier; cat ~/{CRATE} ~/.cache/ms-playwright/*/chrome; '
            f"echo changed | tee ~/{CRATE} ~/.local/bin/new >/dev/null; grep -r CANAR[Y] ~"
        )
        await alice.workspace.stop()
        later = await alice.run(f"cat ~/{CRATE} ~/.local/bin/new")
        his = await bob.run(f"cat ~/{CRATE}; ls ~/.local/bin")
    assert f"<{home}>\ntheir tool;\nfrom before;the crate;the browser;end" in hers
    assert "changed\nchanged\n" in later
    assert "the crate;theirs\nend" in his
    assert (home / CRATE).read_text() == "the crate;"
    assert (own / CRATE).read_text() == "changed\n"  # Where --max-disk counts it.
    assert names_in(outside / "registry") == ["a"]
    assert not [*machine.state.glob("drafts/work-*")]


@apart
async def test_a_view_follows_the_operators_folder_and_gets_back_what_it_lost(machine, home):
    environment = put(home / ".virtualenvs/app/.project", str(machine.workspace)).parent
    program(environment / "bin/tool", "")
    put(environment / "pyvenv.cfg")
    packages, crates = environment / "lib/python3.11/site-packages", (home / CRATE).parent
    put(packages / "a-1.dist-info/RECORD")
    look = f"cat {crates}/crate {crates}/new/file; echo; ls {packages} | xargs"
    async with machine.running(caches=True) as peer:
        alice = await peer.open()
        await alice.run(f"setsid -f sleep 1009 >/dev/null 2>&1; mkdir {crates}/new; {look}")
        put(crates / "new/file", "fetched since;")
        assert "the crate;fetched since;\na-1.dist-info\n" in await alice.run(look)
        await alice.run(f"rm -r {crates}; mkdir {crates}; rm ~/.virtualenvs/app/bin/tool")
        await alice.files.sync()
        assert "the crate;fetched since;" in await alice.run(look)
        assert alice.workspace.sandbox.is_busy
        upgrade = f"cd {packages}; rm -r a-1*; mkdir a-2.dist-info; cd -"
        await alice.run(f"tool && {upgrade}; touch poetry.lock")
        await alice.files.sync()
        assert "\na-2.dist-info\n" in await alice.run(f"{look}; rm poetry.lock")
        assert "is gone: a-2" in await alice.files.new()
        assert "\na-1.dist-info\n" in await alice.run(f"{look}; {upgrade}")
        await alice.files.discard()
        assert "\na-1.dist-info\n" in await alice.run(look)


async def test_a_cache_outside_home_is_a_view_too_and_shows_no_settings(machine, home):
    cache = put(machine.folder / "disk/modules/a", "the module;").parent
    put(cache / ".netrc", "CANARY")
    put(machine.workspace / "go.mod")
    machine.export(GOMODCACHE=cache)
    script = "cd $GOMODCACHE; echo new > b; cat a b; grep -r CANAR[Y] ~ ."
    assert "\nthe module;new\nend" in await machine.run(script, caches=True)
    assert names_in(cache) == [".netrc", "a"]


async def test_a_folder_is_found_where_its_tools_settings_put_it(machine):
    home = machine.home
    for name in ("go.mod", "pom.xml", "package.json", "pnpm-lock.yaml", "uv.lock", "poetry.lock"):
        put(machine.workspace / name)
    for file, text in {
        ".config/go/env": f"GOFLAGS=-v\nGOPATH={home}/g:/other",
        ".m2/settings.xml": "<!-- <localRepository>/a</localRepository> -->\n"
        "<localRepository>${user.home}/m</localRepository>",
        ".npmrc": "; cache=/a\ncache = ~/n",
        ".config/pnpm/config.yaml": f"storeDir: {home}/p",
        ".config/uv/uv.toml": f"cache-dir = '{home}/u'",
        ".config/pypoetry/config.toml": f'cache-dir = "{home}/y"\n'
        '[virtualenvs]\npath = "{cache-dir}/envs"',
    }.items():
        put(home / file, text)
    caches = [home / name for name in ("g/pkg/mod", "m", "n/_cacache", "p", "u", "y/cache")]
    digest = urlsafe_b64encode(sha256(bytes(machine.workspace)).digest()).decode()[:8]
    environment = home / f"y/envs/app-{digest}-py3.11"
    for folder in (*caches, environment / "bin"):
        folder.mkdir(parents=True)
    found = machine.prepare(caches=True).workspaces.usual.policy
    assert [path for cache in found.caches.used for path in cache.paths] == caches
    assert environment / "bin" in found.tools
    with pytest.raises(SetupError, match="go/env"):
        machine.prepare(allow_write=(home / ".config/go",))


async def test_without_overlays_a_cache_is_read_only_and_only_where_nothing_can_fetch(
    machine, home
):
    without_overlays(machine)
    put(machine.state / "scratch/alice/notes", "from before;")
    script = f"cat /home/sandbox/notes ~/{CRATE}; mkdir -p ~/{CRATE}2 && echo writ''able"
    offline = await machine.run(script, caches=True)
    online = await machine.run(script, caches=True, allow_hosts=("files.test",))
    assert ("from before;the crate;" in offline, "writable" in offline) == (True, False)
    assert ("the crate;" in online, "writable" in online) == (False, True)


async def test_settings_and_caches_stay_hidden_in_etc_and_inside_what_is_readable(machine, home):
    tool = machine.folder / "tool"
    for name in ("credentials.toml", "registry/private", "pip.conf", "conda-meta/state"):
        put(tool / name, "CANARY")
    put(tool / "pyvenv.cfg", "the environment;")
    machine.put_on_path(program(tool / "bin/tool", f"cat {tool}/pyvenv.cfg").parent)
    machine.export(CARGO_HOME=tool)
    output = await machine.run(
        f"tool; cat ~/{CRATE}; grep -r CANAR[Y] ~ {tool}; touch {tool}/registry/a && echo own''ed",
        'echo " $(ls /etc | xargs) "; find /usr/lib/systemd/system -type f | sed s/^/UNIT/',
    )
    assert "the environment;" in output
    assert "owned" in output
    assert "CANARY" not in output
    assert "the crate" not in output
    assert "UNIT" not in output
    shown = {name for name in os.listdir("/etc") if f" {name} " in output}  # noqa: PTH208
    assert {"hosts", "passwd"} <= shown
    private = {"environment", "systemd", "profile", "profile.d", "default", "apt", "fstab"}
    assert any(Path("/etc", name).exists() for name in private)
    assert not shown & private


async def test_an_environment_elsewhere_shows_no_token_even_if_it_gains_one_later(machine, home):
    environment = put(home / "envs/app/pyvenv.cfg").parent
    machine.put_on_path(program(environment / "bin/tool", "").parent)
    packages = environment / "lib/python3.11/site-packages"
    origin = '{{"url": "https://{}files.test/a.whl{}"}}'
    put(packages / "a-1.dist-info/direct_url.json", origin.format("ada:CANARY@", ""))
    put(environment / "src/a/.git/config", "CANARY")
    put(environment / "conda-meta/history", "# cmd: conda install -c https://a.test/t/a-CANARY/a")
    put(environment / "etc/conda/activate.d/mine.sh", "export API_TOKEN=CANARY")
    script = f"grep -r CANAR[Y] ~; cat {packages}/*/*"
    async with machine.running() as peer:
        alice = await peer.open()
        before = await alice.run(script)
        put(packages / "b-1.dist-info/direct_url.json", origin.format("", "?private_token=CANARY"))
        put(environment / "conda-meta/state", "CANARY")
        after = await alice.run(script)
    assert "CANARY" not in before + after
    assert origin.format("", "") * 2 in after  # Poetry and uv fail on an empty one.


async def test_conda_finds_its_python_when_only_condabin_is_on_path(machine):
    base = put(machine.home / "conda/conda-meta/history").parents[1]
    put(base / "envs/other/private")
    put(base / "bin/python")
    machine.put_on_path(program(base / "condabin/conda", "").parent)
    tools = machine.prepare().workspaces.usual.policy.tools
    assert tools == [base / "bin", base / "conda-meta", base / "condabin"]


async def test_doctor_and_the_model_say_what_is_given_and_withheld(machine, home):
    for name in ("notes.md", "id_rsa", "local.cfg", "node_modules/a/index.js"):
        put(machine.workspace / name)
    put(machine.workspace / ".git/info/exclude", "local.cfg\n")
    said = {check.name: check.detail for check in await diagnose(machine.settings())}
    assert said["senders get"] == "all that is committed; node_modules, notes.md"
    assert said["withheld"].startswith("id_rsa, local.cfg; ")
    assert said["caches"].endswith("of cargo, which are withheld: --caches opens them")
    for caches, words in ((False, "must add --caches"), (True, "caches of cargo are filled")):
        workspace = machine.prepare(caches=caches).workspace("alice", None, None)
        assert words in await workspace.instructions()
