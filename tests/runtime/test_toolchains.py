"""Real toolchains in the sandbox, offline, on projects that the operator has built once."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import platformdirs
import pytest

from tests.support.machine import git, link, program, put, repository

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TOOLS = platformdirs.user_cache_path("cotal-codex") / "tools"
RUSTUP = shutil.which("rustup") or Path.home() / ".cargo/bin/rustup"
RUSTUP_HOME = os.environ.get("RUSTUP_HOME", Path.home() / ".rustup")
NODE = shutil.which("node")
WHEELS = f"--no-index --find-links {TOOLS}/wheels"
A_HOST = ("files.test",)


@pytest.fixture(autouse=True)
def _tools(machine):
    assert TOOLS.exists(), "Run scripts/install-tools first."
    for name in ("uv", "poetry", "pre-commit"):  # As pipx installs them.
        link(machine.home / ".local/bin" / name, TOOLS / "python/bin" / name)
    machine.put_on_path(machine.home / ".local/bin")


def operator_runs(machine, script):
    done = subprocess.run(["sh", "-ec", script], cwd=machine.workspace, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


async def model_runs(machine, script, **settings):
    """Run a script that may take longer than Codex waits for one command. It must succeed."""
    async with machine.running(**settings) as peer:
        talk = await peer.open()
        await talk.run(f"cat >/tmp/job <<'END'\n{script}\nEND")
        job = "sh -c 'touch /tmp/began; sh -ex /tmp/job; echo $? >/tmp/code' >/tmp/out 2>&1"
        await talk.run(f"setsid -f {job}; until rm /tmp/began; do sleep 0.1; done")
        wait = "timeout 5 sh -c 'until [ -s /tmp/code ]; do sleep 0.2; done' && echo fini''shed"
        while "finished" not in await talk.run(wait):
            pass
    output, code = (machine.state / "tmp/alice" / name for name in ("out", "code"))
    assert code.read_text() == "0\n", output.read_text()
    code.unlink()
    return output.read_text()


async def test_cargo_through_rustup_with_a_private_git_dependency(machine):
    package = '[package]\nname = "{}"\nversion = "0.1.0"\nedition = "2021"\n'
    library = repository(
        machine.home / "library",
        {"Cargo.toml": package.format("library"), "src/lib.rs": 'pub const A: &str = "PRIVATE";'},
    )
    needs = f'[dependencies]\nlibrary = {{ git = "file://{library}" }}\n'
    main = 'fn main() { println!("got {}", library::A); }'
    files = {"Cargo.toml": package.format("app") + needs, "src/main.rs": main}
    repository(machine.workspace, files | {".gitignore": "target\n"})
    machine.put_on_path(Path(RUSTUP).parent)
    machine.export(RUSTUP_HOME=RUSTUP_HOME)
    operator_runs(machine, "RUSTUP_AUTO_INSTALL=0 cargo fetch")
    assert "PRIVATE" not in await model_runs(machine, "cargo -V; ! grep -r PRIVAT[E] ~")
    built = await model_runs(machine, "cargo run --offline", caches=True, allow_hosts=A_HOST)
    assert "got PRIVATE" in built


async def test_go_with_its_module_cache(machine):
    served = machine.folder / "proxy/example.test/library/@v"
    module = put(served / "v1.0.0.mod", "module example.test/library\n").read_text()
    put(served / "v1.0.0.info", '{"Version": "v1.0.0"}')
    with zipfile.ZipFile(served / "v1.0.0.zip", "w") as archive:
        for name, text in (("go.mod", module), ("a.go", 'package library\nconst A = "PRIVATE"')):
            archive.writestr(f"example.test/library@v1.0.0/{name}", text)
    main = 'package main\nimport "example.test/library"\nfunc main() { println("got", library.A) }'
    needs = "module app\ngo 1.19\nrequire example.test/library v1.0.0\n"
    repository(machine.workspace, {"go.mod": needs, "main.go": main})
    operator_runs(machine, f"GOSUMDB=off GOPROXY=file://{machine.folder}/proxy go mod tidy")
    assert "PRIVATE" not in await model_runs(machine, "go version; ! grep -r PRIVAT[E] ~")
    assert "got PRIVATE" in await model_runs(machine, "go run .", caches=True, allow_hosts=A_HOST)


async def test_maven_java_cmake_and_chromium(machine):
    names = "<groupId>team</groupId><artifactId>parent</artifactId><version>1</version>"
    pom = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"
    put(machine.home / "jars/team/parent/1/parent-1.pom", pom.format(names))
    put(machine.home / "jars/team/parent/1/_remote.repositories", "parent-1.pom>a-mirror=\n")
    put(machine.home / ".m2/settings.xml", "<localRepository>${user.home}/jars</localRepository>")
    java = 'class A { public static void main(String[] a) { System.out.println("ja" + "va"); } }'
    files = {
        "pom.xml": pom.format(f"<parent>{names}</parent><artifactId>app</artifactId>"),
        "A.java": java,
        "CMakeLists.txt": "project(a C)\nadd_executable(a a.c)",
        "a.c": "int main(void) { return 0; }",
        "a.html": "<script>document.write('sum ' + 6 * 7)</script>",
    }
    repository(machine.workspace, files)
    output = await model_runs(
        machine,
        "mvn -B -o validate; java A.java; cmake -B out; make -C out; out/a\n"
        "chromium --headless --no-sandbox --disable-gpu --dump-dom file://$PWD/a.html\n"
        "test ! -e ~/.m2/settings.xml",
        caches=True,
    )
    assert all(text in output for text in ("BUILD SUCCESS", "\njava\n", "sum 42"))


async def test_maven_unpacked_in_home_starts_without_its_own_settings(machine):
    installed = Path(shutil.which("mvn")).resolve().parents[1]
    maven = shutil.copytree(installed / "bin", machine.home / "maven/bin").parent
    for name in ("boot", "lib", "conf/logging"):
        link(maven / name, installed / name)
    put(maven / "conf/settings.xml", "<settings><!-- CANARY --></settings>")
    machine.put_on_path(maven / "bin")
    names = "<groupId>team</groupId><artifactId>app</artifactId><version>1</version>"
    pom = f"<project><modelVersion>4.0.0</modelVersion>{names}</project>"
    repository(machine.workspace, {"pom.xml": pom})
    await model_runs(machine, "mvn -B validate; ! grep -r CANAR[Y] ~/maven/conf")


async def test_uv_run_with_hatchling_and_a_generated_version(machine):
    project = (
        '[project]\nname = "app"\nversion = "1"\ndependencies = ["six"]\n'
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
    )
    files = {"pyproject.toml": project, "src/app/__init__.py": "import six, app._version"}
    repository(machine.workspace, files | {".gitignore": "_version.py\n"})
    put(machine.workspace / "src/app/_version.py", "print('version', 7)")
    operator_runs(machine, f"uv sync {WHEELS} --python {Path(sys.executable).resolve()}")
    assert "version 7" in await model_runs(machine, "cd src/app; uv run python -c 'import app'")


async def test_poetry_finds_this_projects_environment_and_no_other(machine):
    files = {"pyproject.toml": '[project]\nname = "app"\n[tool.poetry]\npackage-mode = false\n'}
    repository(machine.workspace, files)
    operator_runs(machine, f"poetry run pip install {WHEELS} six")
    put(machine.home / ".cache/pypoetry/virtualenvs/other-12345678-py3.11/bin/private")
    output = await model_runs(
        machine, "poetry run python -c 'import six; print(six.__file__)'; ls ~/.cache/pypoetry/*"
    )
    assert f"{machine.home}/.cache/pypoetry/virtualenvs/app-" in output
    assert "other-" not in output


async def test_pre_commit_runs_the_hooks_that_the_operator_installed(machine):
    program(machine.home / "hooks/check", "echo 'the hook ran'")
    manifest = "- {id: check, name: check, entry: check, language: script, verbose: true}"
    hooks = repository(machine.home / "hooks", {".pre-commit-hooks.yaml": manifest})
    used = {"repo": str(hooks), "rev": git(hooks, "rev-parse", "HEAD"), "hooks": [{"id": "check"}]}
    repository(machine.workspace, {".pre-commit-config.yaml": json.dumps({"repos": [used]})})
    operator_runs(machine, "pre-commit install-hooks")
    assert "the hook ran" in await model_runs(machine, "pre-commit run --all-files", caches=True)


@pytest.mark.parametrize("is_active", [True, False], ids=["activated", "named by the project"])
async def test_a_conda_environment(machine, is_active):
    environment = link(machine.home / "conda/envs/app", TOOLS / "conda")
    repository(machine.workspace, {"environment.yml": "" if is_active else "name: app\n"})
    put(machine.home / ".conda/environments.txt", f"{environment}\n")
    if is_active:
        machine.export(CONDA_PREFIX=environment)
        machine.put_on_path(environment / "bin")
    output = await model_runs(machine, "micromamba run sh -c 'command -v jq; jq -n 6*7'")
    assert f"{TOOLS}/conda/bin/jq\n42\n" in output


@pytest.fixture
def registry(machine):
    """An npm registry with the packages `one` and `two`, which only the operator can reach."""
    served = machine.folder / "registry"
    handler = partial(SimpleHTTPRequestHandler, directory=served)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name in ("one", "two"):
            about = {"name": name, "version": "1.0.0"}
            source = put(served / f"{name}.d/package.json", json.dumps(about)).parent
            put(source / "index.js", f"console.log('package', '{name}')")
            with tarfile.open(tarball := served / f"{name}.tgz", "w:gz") as archive:
                archive.add(source, "package")
            digest = hashlib.sha1(tarball.read_bytes()).hexdigest()
            about["dist"] = {"tarball": f"{url}/{name}.tgz", "shasum": digest}
            listing = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": about}}
            put(served / name, json.dumps(listing))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = f"registry={url}\naudit=false\nupdate-notifier=false\n"
        repository(machine.workspace, {"package.json": "{}", ".npmrc": settings})
        machine.put_on_path(Path(NODE).parent)
        yield
        server.shutdown()


async def test_npm_ci_from_the_cache(machine, registry):
    operator_runs(machine, "npm install one")
    script = "npm ci --offline; node -e 'require(\"one\")'"
    assert "package one" in await model_runs(machine, script, caches=True)


async def test_pnpm_from_corepack_adds_a_package_from_the_store(machine, registry):
    shutil.copytree(TOOLS / "corepack", machine.home / ".cache/node/corepack")
    machine.put_on_path(TOOLS / "node/bin")
    operator_runs(machine, "corepack pnpm add one two; corepack pnpm remove two")
    await model_runs(machine, "corepack pnpm install --offline; node -e 'require(\"one\")'")
    script = "corepack pnpm add --offline two; node -e 'require(\"two\")'"
    assert "package two" in await model_runs(machine, script, caches=True)


async def test_pnpm_11_runs_a_script_without_installing_and_keeps_offline(machine, registry):
    machine.put_on_path(TOOLS / "pnpm/bin")
    put(machine.workspace / "package.json", json.dumps({"scripts": {"postinstall": "echo again"}}))
    operator_runs(machine, "pnpm add one two; pnpm remove two")
    output = await model_runs(machine, "touch package.json; pnpm exec node -e 'require(\"one\")'")
    assert ("package one" in output, "again" in output) == (True, False)
    script = "timeout 30 pnpm add two; node -e 'require(\"two\")'"
    assert "package two" in await model_runs(machine, script, caches=True)
