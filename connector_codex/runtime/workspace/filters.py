"""Git's filters, which change a file on its way into git. We stand in for Git LFS's alone.

The operator's own filter programs are never run, since a sender would choose their input.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path

import anyio

from connector_codex.runtime.git import Git, terminated
from connector_codex.runtime.workspace.objects import CommitId, ObjectStore, Treeish
from connector_codex.runtime.workspace.repository import Repository

LFS = "lfs"

_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n"
_A_POINTER = re.compile(rb"version https://git-lfs\S+\noid sha256:([0-9a-f]{64})\n")
_HIDES_NOTHING = re.compile(r"lfs|annex|.*(nbstrip|nbdev|jupyter|ipynb|notebook).*", re.IGNORECASE)


async def concealed(paths: Collection[str], git: Git, store: ObjectStore) -> set[str]:
    """The paths whose content a filter may keep out of git, as git-crypt's does by encrypting it.

    What is committed counts too, since a change to `.gitattributes` decrypts nothing.
    """
    setting = ("config", "--name-only", "--get-regexp", r"^filter\.")
    keys = (await git(*setting, ok=(0, 1))).splitlines()
    defined = {key.removeprefix("filter.").rpartition(".")[0] for key in keys}
    hiding = {name for name in defined if not _HIDES_NOTHING.fullmatch(name)}
    if not (hiding and paths):
        return set()
    question, stdin = ("--stdin", "filter"), terminated(paths)
    fields = await git.fields("check-attr", *question, stdin=stdin)
    async with store.temp_dir() as folder:
        git = git.using(GIT_INDEX_FILE=folder / "index").configured({"core.splitIndex": "false"})
        if await git.succeeds("read-tree", "HEAD"):
            fields += await git.fields("check-attr", "--cached", *question, stdin=stdin)
    return {path for path, name in zip(fields[::3], fields[2::3], strict=True) if name in hiding}


async def attribute(
    name: str,
    paths: Collection[str],
    repository: Repository,
    store: ObjectStore,
    tree: Treeish | None,
) -> dict[str, str]:
    """The attribute's value for each path that has one: in the tree, or else in the folder."""
    if not paths:
        return {}
    question, stdin = ("--stdin", name), terminated(paths)
    if tree is None:
        fields = await repository.git.fields("check-attr", *question, stdin=stdin)
    else:
        async with store.temp_dir() as folder:
            index = {"GIT_INDEX_FILE": folder / "index"}
            await store.git.using(None, **index)("read-tree", tree)
            git = repository.git.using(None, GIT_OBJECT_DIRECTORY=store.path / "objects", **index)
            fields = await git.fields("check-attr", "--cached", *question, stdin=stdin)
    found = zip(fields[::3], fields[2::3], strict=True)
    return {path: value for path, value in found if value not in ("unspecified", "unset")}


async def to_lfs_pointer(entry: str, repository: Repository, store: ObjectStore) -> str:
    """Put a file's content where Git LFS keeps it, and return the entry of the pointer to it."""
    mode, blob = entry.split()
    if not mode.startswith("100"):
        return entry
    with store.temp_file() as content:
        await store.git("cat-file", "blob", blob, stdout=content)
        size = os.fstat(content.fileno()).st_size
        if not size or _A_POINTER.match(os.pread(content.fileno(), 200, 0)):
            return entry

        def keep() -> str:
            with open(content.fileno(), "rb", closefd=False) as source:
                source.seek(0)
                name = hashlib.file_digest(source, "sha256").hexdigest()
                if not (home := _lfs_object(repository, name)).exists():
                    home.parent.mkdir(parents=True, exist_ok=True)
                    source.seek(0)
                    with home.with_suffix(".part").open("wb") as part:
                        shutil.copyfileobj(source, part)
                        part.flush()
                        os.fsync(part.fileno())
                    home.with_suffix(".part").replace(home)
            return name

        pointer = _POINTER.format(await anyio.to_thread.run_sync(keep), size)
    return f"{mode} {await store.git('hash-object', '-w', '--stdin', stdin=pointer)}"


async def from_lfs_pointer(entry: str, repository: Repository, store: ObjectStore) -> str:
    """The entry of the content that a pointer names, if the operator has that content."""
    mode, blob = entry.split()
    if mode.startswith("100") and int(await store.git("cat-file", "-s", blob)) < 1024:
        pointer = _A_POINTER.match(os.fsencode(await store.git("cat-file", "blob", blob)))
        if pointer and (content := _lfs_object(repository, pointer[1].decode())).exists():
            return f"{mode} {await store.git('hash-object', '-w', '--no-filters', content)}"
    return entry


async def lfs_files_added(
    tip: CommitId, known: Collection[CommitId], git: Git, repository: Repository
) -> list[str]:
    """The ids of the operator's LFS files that `tip` points to, in commits that `known` lack."""
    if not (repository.common / "lfs/objects").exists():
        return []
    small = ("--filter=object:type=blob", "--filter=blob:limit=1024", "--filter-provided-objects")
    revisions = terminated([tip, *(f"^{each}" for each in known)], "\n")
    blobs = await git(
        "rev-list", "--objects", "--no-object-names", *small, "--stdin", stdin=revisions
    )
    contents = os.fsencode(await git("cat-file", "--batch", stdin=f"{blobs}\n")) if blobs else b""
    found = {name.decode() for name in _A_POINTER.findall(contents)}
    return sorted(name for name in found if _lfs_object(repository, name).exists())


def _lfs_object(repository: Repository, name: str) -> Path:
    return repository.common / "lfs/objects" / name[:2] / name[2:4] / name
