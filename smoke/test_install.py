"""The wheel in a clean environment, which has its declared dependencies and nothing else."""

import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from mesh import Link
from tests.support.broker import nats_server
from tests.support.user import ROOT


def dependencies(distribution, extras):
    """All that it needs, from among what is installed here."""
    for requirement in map(Requirement, distribution.requires or ()):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            needed = metadata.distribution(requirement.name)
            assert needed.version in requirement.specifier
            yield needed
            yield from dependencies(needed, requirement.extras)


def install_wheel(folder):
    """Returns the environment's `bin`. Dependencies are linked in, so no index is needed."""
    target = folder / "venv"
    venv.create(target, symlinks=True)
    build = ["build", "--wheel", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run([sys.executable, "-m", *build], check=True)
    [wheel] = folder.glob("*.whl")
    pip = ["pip", "--python", target / "bin/python", "install", "--no-index", "--no-deps", wheel]
    subprocess.run([sys.executable, "-m", *pip, "--disable-pip-version-check"], check=True)

    packages = Path(sysconfig.get_path("purelib", "venv", {"base": target}))
    [ours] = metadata.distributions(name="cotal-codex", path=[str(packages)])
    for needed in dependencies(ours, ["codex"]):
        for name in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(needed.locate_file(name))
    assert (packages / "mesh/py.typed").exists()
    assert (packages / "connector_codex/py.typed").exists()
    return target / "bin"


async def test_the_wheel_runs_up_and_the_connector_away_from_the_checkout(
    user, folder, space, model
):
    commands = install_wheel(folder)
    user.program = [commands / "cotal-codex"]
    user.env["PATH"] = "/usr/bin:/bin"
    user.env["NATS_SERVER_BIN"] = nats_server()
    del user.env["PYTHONPATH"]

    assert "42000" in (await user.runs("up", input="!echo $((6 * 7000))\n")).out
    assert (Path((await user.runs("extension-path")).out.strip()) / "index.js").exists()

    link = ("--link", Link(space.access))
    connector = ("connector", "codex-app-server", *link, "--codex-home", model.profile(user.home))
    async with user.starts(*connector, program=[commands / "cotal"]) as peer:
        await peer.shows("peer.online")
        async with user.starts("ask", *link, "Hello") as ask:
            (await model.asked("Hello")).says("Hello from the wheel")
            assert (await ask.ends()).out == "Hello from the wheel\n"
