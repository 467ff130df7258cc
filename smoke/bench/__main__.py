"""What the peer costs over bare Codex, on a generated project or on a real one."""

import argparse
import platform
import sys
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import anyio
import psutil

from smoke.bench import on_a_project, on_one_file
from smoke.bench.projects import Generated, Real
from smoke.bench.rig import rig

USUAL = Generated(tracked=3000, dependencies=30_000, commits=10_000)
MANY_FILES = Generated(tracked=20_000)
LONG_HISTORY = Generated(tracked=3000, commits=12_000)

ON_A_PROJECT = {
    **dict.fromkeys(["first_command", "copy_disk", "warm", "commands", "ask"], USUAL),
    **dict.fromkeys(["parallel", "watching"], USUAL),
    **dict.fromkeys(["untouched", "after_status", "after_edit"], MANY_FILES),
    "commit": LONG_HISTORY,
}
ON_ONE_FILE = ("start", "control", "restart", "idle", "disk", "memory")
MEASURES = (*ON_A_PROJECT, *ON_ONE_FILE)


async def run(options):
    print(f"{platform.platform()}, {psutil.cpu_count()} cores, Python {platform.python_version()}")
    fresh = partial(rig, overlays=not options.no_overlays)
    for generated, names in groupby(options.measures or MEASURES, ON_A_PROJECT.get):
        if generated:
            await run_on_a_project(fresh, generated, names, options)
            continue
        for name in names:
            async with fresh() as ready:
                await getattr(on_one_file, name)(ready)


async def run_on_a_project(fresh, generated, names, options):
    """These measures share one peer, since a large project takes long to write."""
    if options.project:
        project, one_commit = Real(options.project), Real(options.project, has_history=False)
    else:
        project = generated.scaled(options.scale)
        one_commit = replace(project, commits=1)
    print(f"On {project}{', without overlays' if options.no_overlays else ''}:")
    async with fresh(project) as ready:
        for name in names:
            if name == "commit":
                async with fresh(one_commit) as other:
                    await on_a_project.commit(ready, options.rounds, other)
            else:
                await getattr(on_a_project, name)(ready, options.rounds)


def repository_at(text):
    if not (path := Path(text).resolve()).joinpath(".git").is_dir():
        raise argparse.ArgumentTypeError(f"{text} has no .git folder")
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m smoke.bench", description=__doc__)
    parser.add_argument("measures", nargs="*", choices=[*MEASURES, []])
    parser.add_argument("--no-overlays", action="store_true", help="copy dependencies instead")
    parser.add_argument("--project", type=repository_at, help="a real one, which is copied")
    parser.add_argument("--scale", type=float, default=1, help="of the generated projects")
    parser.add_argument("--rounds", type=int, default=10)
    sys.stdout.reconfigure(line_buffering=True)
    anyio.run(run, parser.parse_args())
