"""Earlier releases, taken from the repository's history."""

import subprocess

import pytest

from tests.support.peer import ROOT

FORMATS = {"ca3175c": 1, "856b97e": 2}
"""The commit of each release, and the format of the journal that it writes."""


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"This checkout's history lacks the release {commit}. Run `git fetch --unshallow`, "
            "or test in a full clone.",
            pytrace=False,
        )
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder
