"""`/get`: one file from inside the sandbox, or all the work as a patch for a clone."""

from pathlib import Path
from unittest.mock import AsyncMock

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime.sandbox.plan import Mount, Plan
from connector_codex.runtime.workspace import NotRead
from connector_codex.runtime.workspace.reading import _mounts_for
from tests.runtime.workspace.desk import LINES, contents, desk, edit, sh
from tests.support.machine import git, put, repository

ALL = 10**6


async def test_a_file_is_read_as_commands_see_it_and_no_link_leads_out(machine):
    repo = repository(machine.workspace, {".gitignore": "private\n", "app.py": "one\n"})
    put(repo / "private", "CANARY")
    put(outside := machine.folder / "outside", "CANARY")
    script = f"ln -s {outside} out; ln -s {repo}/private in; ln -s app.py alias; mkfifo pipe"
    alice = await desk(machine, f"{script}; echo two > app.py; echo odd > './-$(a) b'")
    read = alice.workspace.read_file
    attached = await alice.workspace.add_attachment("shot.png", 2, [b"\0\xff"])

    assert await read("alias", limit=ALL) == await read(f"{repo}/app.py", limit=ALL) == b"two\n"
    assert await read("-$(a) b", limit=2) == b"od"
    assert await read(str(attached), limit=ALL) == b"\0\xff"
    for path in ("out", "in", "private", str(outside), "../outside", "a\0b"):
        with pytest.raises(NotRead, match="no such file"):
            await read(path, limit=ALL)
    for path, why in ((".", "a folder"), ("pipe", "not a plain file")):
        with pytest.raises(NotRead, match=why):
            await read(path, limit=ALL)


async def test_reading_does_not_hide_that_the_running_sandbox_is_out_of_date(machine):
    put(allowed := machine.folder / "allowed", "one")
    alice = await desk(machine, allow_read=(allowed,))
    put(machine.folder / "new", "two")
    (machine.folder / "new").replace(allowed)
    alice.workspace.sandbox.stop = stop = AsyncMock()

    assert await alice.workspace.read_file(str(allowed), limit=ALL) == b"two"
    await alice.workspace.begin_turn()

    stop.assert_awaited_once()


@pytest.mark.parametrize(
    ("place", "kept"),
    [
        ("/tmp/shot.png", ["/tmp", "/opt"]),
        ("/tmp/a/project/app.py", ["/tmp/a/project", "/opt"]),
        ("/tmp/a/project/b/cache/x", ["/tmp/a/project/b/cache", "/opt"]),
    ],
)
def test_no_mount_point_is_made_where_a_running_command_could_put_a_link(place, kept):
    own = [
        Mount(Path("/own", str(n)), Path(at), "write")
        for n, at in enumerate(["/tmp", "/tmp/a/project"])
    ]
    hosts = [Mount(Path(at), Path(at), "read") for at in ("/tmp/a/project/b/cache", "/opt")]
    plan = Plan(mounts=[*own, *hosts], cwd=Path("/"), env={})
    assert [str(each.target) for each in _mounts_for(plan, Path(place))] == kept


async def test_the_patch_applies_in_a_clone_and_has_nothing_of_the_operators(machine):
    repo = repository(machine.workspace, {"app.py": LINES, "old": "old\n", "moved": LINES * 2})
    sh(repo, "git lfs install --local; git lfs track '*.bin'; echo big > a.bin; echo b > b.bin")
    sh(repo, f"git add .; git commit -m Large; cp -a . {(clone := machine.folder / 'clone')}")
    edit(repo / "app.py", "line 1", "CANARY")
    put(repo / "draft", "CANARY\n")
    alice = await desk(machine, "sed -i 's/line 3$/three/' app.py; rm old")
    await alice.commit()
    alice.sh(r"printf '\0\377' > é.png; chmod +x app.py; mv moved there; ln -s there link")
    alice.sh("echo more >> a.bin; rm b.bin; echo c > c.bin")

    patched = await alice.workspace.patch(limit=ALL)

    (machine.folder / "work.patch").write_bytes(patched.content)
    sh(clone, "git apply ../work.patch; test -x app.py; test -L link")
    expected = contents(alice.copy, without=[".git", "draft"])
    expected["app.py"] = expected["app.py"].replace(b"CANARY", b"line 1")
    assert contents(clone, without=[".git"]) == expected
    assert b"CANARY" not in patched.content
    assert git(repo, "rev-parse", "main").startswith(patched.commit)
    assert sh(clone, "git add .; git show :a.bin").startswith("version https://git-lfs")


async def test_a_patch_that_would_not_apply_is_refused_with_the_reason(machine):
    library = repository(machine.folder / "library", {"lib.py": "lib\n"})
    repo = repository(machine.workspace, {".gitattributes": "*.enc filter=sops\n", "app.py": "1\n"})
    sh(repo, f"git -c protocol.file.allow=always submodule add {library} lib")
    sh(repo, "git lfs install --local; git lfs track '*.bin'; echo big > a.bin")
    sh(repo, "git add .; git commit -m More; echo 2 > app.py; echo bigger > a.bin")
    alice = await desk(machine)
    assert (await alice.workspace.patch(limit=ALL)).content == b""

    for path, why in {
        "app.py": "has not committed",
        "a.bin": "has not committed",
        "lib/lib.py": "in a submodule",
        "key.enc": "the git filter sops",
    }.items():
        file = alice.copy / path
        before = file.read_text() if file.exists() else None
        file.write_text("changed\n")
        with pytest.raises(SetupError, match=f"{path}.*{why}"):
            await alice.workspace.patch(limit=ALL)
        file.unlink() if before is None else file.write_text(before)


async def test_a_folder_with_no_git_has_a_patch_too(machine):
    put(machine.workspace / "notes", "one\n")
    alice = await desk(machine, "echo two >> notes")
    (machine.folder / "work.patch").write_bytes((await alice.workspace.patch(limit=ALL)).content)
    sh(machine.workspace, f"git apply {machine.folder}/work.patch")
    assert (machine.workspace / "notes").read_text() == "one\ntwo\n"
