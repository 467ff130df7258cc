"""What must still work inside the sandbox: git, and the toolchains that the operator has."""

import sys
import venv

from connector_codex.runtime.sandbox import toolchains
from connector_codex.settings import WorkspaceMode
from tests.support.machine import link, program, put, repository


async def test_git_and_ripgrep_work(any_machine):
    repository(any_machine.workspace)
    output = await any_machine.run(
        "echo two > app.py; echo x > new; "
        "echo \"<$(git status --short | tr '\\n' ,)>\"; git diff; git log --format=%s; rg tw."
    )
    assert "< M app.py,?? new,>" in output
    assert "+two\nBegin\n" in output
    assert "app.py:two" in output


async def test_toolchains_work_and_their_credentials_stay_hidden(machine):
    """These installers are in no registry, so each tool is only laid out as they would do it."""
    home, brew = machine.home, machine.folder / "homebrew"

    def tool(path, needs, name):
        put(needs, f"{name} works;")
        return program(path, f"cat {needs}")

    program(home / ".pyenv/bin/pyenv", 'exec "$PYENV_ROOT/libexec/pyenv"')
    program(
        home / ".pyenv/libexec/pyenv", 'exec "$PYENV_ROOT/versions/$(cat "$PYENV_ROOT/version")/py"'
    )
    program(home / ".pyenv/shims/pytest", "exec pyenv")
    put(home / ".pyenv/version", "3.12")
    tool(home / ".pyenv/versions/3.12/py", home / ".pyenv/versions/3.12/lib/os.py", "pyenv")

    pythons = home / ".local/share/uv/python"
    tool(pythons / "cpython-3.13.1/bin/python", pythons / "cpython-3.13.1/lib/os.py", "uv")
    link(pythons / "cpython-3.13", "cpython-3.13.1")
    link(machine.workspace / ".venv/bin/python", pythons / "cpython-3.13/bin/python")
    program(home / ".local/bin/uv", "exec .venv/bin/python")

    black = home / ".local/share/pipx/venvs/black"
    put(black / "pyvenv.cfg")
    link(home / ".local/bin/black", tool(black / "bin/black", black / "lib/black.py", "pipx"))

    node = home / ".nvm/versions/node/v22"
    tool(node / "lib/node_modules/npm/bin/cli.js", node / "lib/node_modules/npm/index.js", "nvm")
    link(node / "bin/npm", "../lib/node_modules/npm/bin/cli.js")

    put(brew / "Cellar/oniguruma/6/lib/libonig", "brew works;")
    link(brew / "opt/oniguruma", "../Cellar/oniguruma/6")
    program(brew / "Cellar/jq/1/bin/jq", f"cat {brew}/opt/oniguruma/lib/libonig")
    link(brew / "bin/jq", "../Cellar/jq/1/bin/jq")

    program(home / ".cargo/bin/cargo", "true")
    program(home / "bin/mine", "echo 'mine works;'")
    program(home / ".docker/bin/docker", "echo 'docker works;'")
    secrets = [
        *(home / name for name in (".cargo/credentials.toml", ".docker/config.json", ".npmrc")),
        *(home / name for name in (".local/share/keyrings/login", "lib/diary", "top")),
        *(node / "etc/npmrc", brew / "var/postgres/data", brew / "etc/my.cnf"),
    ]
    for path in secrets:
        put(path, "CANARY")
    machine.put_on_path(
        *(home / name for name in (".pyenv/shims", ".pyenv/bin", ".local/bin", ".cargo/bin")),
        *(node / "bin", brew / "bin", home / "bin", home / ".docker/bin", home, "/", "."),
    )

    output = await machine.run(
        "pytest; uv; black; npm; jq; mine; docker", f"cat {' '.join(map(str, secrets))}"
    )

    for name in ("pyenv", "uv", "pipx", "nvm", "brew", "mine", "docker"):
        assert f"{name} works;" in output
    assert "CANARY" not in output


async def test_a_projects_tests_run_in_its_activated_virtual_environment(machine, monkeypatch):
    # As in a container, where the project is in /usr/src/app.
    monkeypatch.setattr(toolchains, "SYSTEM", (*toolchains.SYSTEM, machine.folder))
    venv.create(machine.workspace / ".venv", symlinks=True)
    machine.put_on_path(machine.workspace / ".venv/bin")
    put(
        machine.workspace / "test_it.py",
        "import sqlite3, tempfile, unittest\n"
        "class It(unittest.TestCase):\n"
        "    def test_it(self): tempfile.TemporaryFile().close()\n",
    )
    output = await machine.run("python -m unittest", "python -V; touch .venv/lib/planted.pth")
    assert "Ran 1 test" in output
    assert "\nOK\n" in output
    assert sys.version.split()[0] in output
    assert not (machine.workspace / ".venv/lib/planted.pth").exists()


def environment_with_a_python_off_the_path(machine, place):
    """As uv lays it out: the environment names a link to the newest patch release."""
    pythons = machine.home / "pythons"
    put(library := pythons / "3.13.1/lib/python3.13/os.py", "the standard library")
    program(pythons / "3.13.1/bin/python", f'cat {library}; echo " in <$VIRTUAL_ENV>"')
    put(pythons / "3.13.1/etc/pip.conf", "CANARY")
    link(pythons / "3.13", "3.13.1")
    put(place / "pyvenv.cfg", f"home = {pythons}/3.13/bin\n")
    link(place / "bin/python", pythons / "3.13/bin/python")
    return place


async def test_the_projects_environment_is_active_and_its_python_need_not_be_on_path(machine):
    place = environment_with_a_python_off_the_path(machine, machine.workspace / ".venv")
    output = await machine.run("python; cat ~/../*/pythons/*/etc/*; cat $PWD/../pythons/*/etc/*")
    assert f"the standard library in <{place}>" in output
    assert "CANARY" not in output


async def test_a_package_of_a_monorepo_gets_the_environment_at_the_top(machine):
    top = repository(machine.workspace, {"packages/api/app.py": ""})
    place = environment_with_a_python_off_the_path(machine, top / ".venv")
    assert f"library in <{place}>" in await machine.run("python", workspace=top / "packages/api")


async def test_an_environment_that_the_copy_lacks_is_not_activated(machine):
    environment_with_a_python_off_the_path(machine, repository(machine.workspace) / ".venv")
    assert "<>" in await machine.run('echo "<$VIRTUAL_ENV>"', workspace_mode=WorkspaceMode.ISOLATED)


async def test_npm_does_not_look_for_its_own_updates(machine):
    assert "<false>" in await machine.run('echo "<$(npm config get update-notifier)>"')


async def test_an_environment_that_leads_through_a_senders_folder_opens_nothing(machine):
    """The `home` would lead to a standard library, with the operator's keys beside it."""
    keys = put(machine.home / ".ssh/key", "CANARY").parent
    out = machine.home / "out"
    put(out / "lib/python3/os.py")
    put(out / "bin/python")
    link(out / "share", keys)
    put(machine.workspace / ".venv/pyvenv.cfg", f"home = {out}/bin\n")
    assert "CANARY" not in await machine.run(f"cat {keys}/key {out}/share/key", allow_write=(out,))
