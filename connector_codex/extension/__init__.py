"""The JavaScript package through which the official Cotal CLI launches us."""

import hashlib
import json
import sys
from importlib import metadata, resources
from pathlib import Path

import platformdirs


def write_package(config_root: Path, *, factory: bool) -> Path:
    """Write the package for `cotal ext add`, with our version and the path of our Python.

    The official CLI copies the folder away, and our virtual environment may not be on its PATH.
    Each of its two contracts refuses the other's package: one calls a `factory` that the manifest
    describes, and the other has the package register itself when imported.
    """
    install = hashlib.sha256(f"{sys.executable} {factory}".encode()).hexdigest()[:12]
    folder = platformdirs.user_data_path("cotal-codex") / f"extension-{install}"
    source = resources.files(__name__)
    manifest = json.loads((source / "package.json").read_text(encoding="utf-8"))
    scripts = ["index.js"]
    if not factory:
        scripts.append("register.js")
        del manifest["cotal"]
        manifest |= {"exports": "./register.js", "peerDependencies": {"@cotal-ai/core": "*"}}
    files = {
        **{name: (source / name).read_text(encoding="utf-8") for name in scripts},
        "package.json": json.dumps(manifest | {"version": metadata.version("cotal-codex")}),
        "install.json": json.dumps({"python": sys.executable, "configs": str(config_root)}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder
