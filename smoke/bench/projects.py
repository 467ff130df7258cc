"""The benchmark's projects: generated to a size, or copied from a real one."""

import random
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.support.machine import git, put


@dataclass(frozen=True)
class Generated:
    """A repository with files of 4 kB, and an ignored `node_modules` with files of 2 kB."""

    tracked: int
    dependencies: int = 0
    commits: int = 1

    def __str__(self):
        return (
            f"{self.tracked:,} tracked files, {self.dependencies:,} in dependencies, "
            f"{self.commits:,} commits"
        )

    def scaled(self, factor):
        sizes = (self.tracked, self.dependencies, self.commits)
        return Generated(*(size and max(1, round(size * factor)) for size in sizes))

    def write(self, folder):
        """Each commit after the first changes one file. The same sizes give the same project."""
        dice = random.Random(0)

        def file(path, text):
            return f"M 100644 inline {path}\ndata {len(text)}\n{text}\n"

        def source(number):
            return file(f"src/{number // 30}/{number}.txt", dice.randbytes(2000).hex())

        def commit(number):
            who = f"Operator <operator@example.invalid> {1_600_000_000 + number} +0000"
            return f"commit refs/heads/main\ncommitter {who}\ndata 7\nChange\n"

        stream = [commit(0), file(".gitignore", "node_modules/\n"), file("package.json", "{}\n")]
        stream += map(source, range(self.tracked))
        for number in range(1, self.commits):
            stream += [commit(number), source(dice.randrange(self.tracked))]
        folder.mkdir(parents=True, exist_ok=True)
        git(folder, "init", "-b", "main")
        importing = ["git", "-C", folder, "fast-import", "--quiet"]
        subprocess.run(importing, input="".join(stream), text=True, check=True)
        git(folder, "reset", "--hard")
        for number in range(self.dependencies):
            path = f"node_modules/package{number // 40}/lib{number // 10 % 4}/{number}.js"
            put(folder / path, dice.randbytes(1000).hex())


@dataclass(frozen=True)
class Real:
    """Someone's repository. It is only read."""

    path: Path
    has_history: bool = True

    def __str__(self):
        return self.path.name if self.has_history else f"{self.path.name} as one commit"

    def write(self, folder):
        shutil.copytree(self.path, folder, symlinks=True, dirs_exist_ok=True)
        if not self.has_history:
            tracked = git(folder, "ls-files", "-z")
            shutil.rmtree(folder / ".git")
            git(folder, "init", "-b", "main")
            adding = ["git", "-C", folder, "update-index", "--add", "--remove", "-z", "--stdin"]
            subprocess.run(adding, input=tracked, text=True, check=True)
            git(folder, "-c", "gc.auto=0", "commit", "-m", "Begin")
        git(folder, "update-index", "-q", "--refresh")  # Each copied file has a new inode.


def tracked_files(folder):
    paths = (folder / name for name in git(folder, "ls-files", "-z").split("\0") if name)
    return [path for path in paths if path.is_file() and not path.is_symlink()]
