"""The operator's commands find a peer by its name, and read its settings from its state folder."""

import json
from pathlib import Path

import pytest

from connector_codex.runtime.config.binary import find_binary
from tests.support.machine import put, repository

pytestmark = pytest.mark.slow

PRUNE = ("prune", "--older-than", "0.001s")


async def test_a_name_means_that_peer_and_no_other(user):
    (elsewhere := user.home / "elsewhere").mkdir()
    await user.runs("up", "--name", "other", input="Hi.\n", cwd=elsewhere, env={"LOGNAME": "bo"})
    await user.runs("up", input="Hi.\n")
    config = put(user.home / "other.toml", 'name = "other"')

    assert "the thread of ada" in (await user.runs(*PRUNE, "--dry-run")).out
    assert "the thread of bo" in (await user.runs(*PRUNE, "--name", "other")).out
    for args, env in ((["--config", config], {}), ([], {"COTAL_NAME": "other"})):
        status = json.loads((await user.runs("status", "--json", *args, env=env)).out)
        assert status["name"] == "other"

    unknown = await user.runs(*PRUNE, "--name", "nobody")
    assert (unknown.code, "codex, other" in unknown.err) == (1, True)
    mismatched = await user.runs(*PRUNE, "--name", "codex", "--state-dir", status["state_dir"])
    assert (mismatched.code, "is the state folder of other" in mismatched.err) == (1, True)

    await user.runs("up", "--name", "other", cwd=put(user.home / "third/file", "").parent)
    ambiguous = await user.runs(*PRUNE, "--name", "other")
    assert (ambiguous.code, status["state_dir"] in ambiguous.err) == (1, True)
    assert (await user.runs("status", "--name", "other", cwd=elsewhere)).code == 5  # Stopped.


async def test_apply_and_prune_run_the_codex_that_the_peer_was_given(user):
    repo = repository(user.workspace)
    stub = put(user.home / "modules/codex_cli_bin.py", "raise ImportError")
    user.env["PYTHONPATH"] += f":{stub.parent}"
    folders = user.env["PATH"].split(":")
    user.env["PATH"] = ":".join(each for each in folders if not Path(each, "codex").exists())
    assert "not installed" in (await user.runs("up")).err

    secret = 'model_providers.mine.experimental_bearer_token="hunter2"'
    flags = ("--codex-bin", find_binary(None).path, "--opt", secret)
    await user.runs("up", *flags, input="!echo two > app.py\n")

    assert (await user.runs("apply")).err == ""
    assert (repo / "app.py").read_text() == "two\n"
    assert "Removed the thread of ada" in (await user.runs(*PRUNE)).out
    [saved] = user.home.glob("state/cotal-codex/up/*/settings.json")
    assert "hunter2" not in saved.read_text()


async def test_a_state_folder_of_the_second_release_keeps_its_protected_paths(user):
    repo = repository(user.workspace)
    await user.runs("up", input="!echo two > app.py\n")
    [saved] = user.home.glob("state/cotal-codex/up/*/settings.json")
    saved.unlink()
    paths = {"trusted": [str(repo / "app.py")], "secrets": []}
    guarded = put(saved.with_name("guarded.json"), json.dumps(paths))

    assert "app.py is named by --protect" in (await user.runs("apply")).err
    assert "Kept the copy of ada" in (await user.runs(*PRUNE)).out

    await user.runs("up")
    assert not guarded.exists()
    put(saved, "{")
    assert "is damaged" in (await user.runs("apply")).err
    assert (repo / "app.py").read_text() == "one\n"
