"""What the peer costs over bare Codex.

python -m smoke.bench [MEASURE ...] [--project PATH] [--scale FACTOR] [--no-overlays]
"""

import argparse
import os
import platform
import signal
import sys
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import anyio
import psutil

from connector_codex.system.disk import size_of
from smoke.projects import Generated, Real, tracked_files
from smoke.rig import Rig, rig
from tests.support.machine import git, put, repository
from tests.support.model import CODEX_BIN
from tests.support.waiting import eventually

REST = 0.1
"""Seconds between samples, so that one side's after-work is not charged to the other."""

MID = Generated(tracked=3000, dependencies=30_000, commits=10_000)
MANY_FILES = Generated(tracked=20_000)
LONG_HISTORY = Generated(tracked=3000, commits=12_000)

BARE_START = """
import anyio, nats, structlog, subprocess, sys
from pydantic import BaseModel
codex = subprocess.Popen([sys.argv[1], "app-server"], stdin=-1, stdout=-1, stderr=-3, bufsize=0)
codex.stdin.write(b'{"id":1,"method":"initialize","params":{"clientInfo":{"name":"a","version":"0"}}}\\n')
codex.stdout.readline()
print("up", flush=True)
"""


async def timed(work):
    await anyio.sleep(REST)
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


def report(title, samples):
    middle, worst = median(samples) * 1000, max(samples) * 1000
    print(f"{title}: {middle:.0f} ms, at worst {worst:.0f} ms (n={len(samples)})")


async def compare(title, rounds, *sides):
    """Each side is an async function of the round that returns seconds. They take turns first."""
    samples = {side: [] for side in sides}
    for round in range(rounds):
        for side in sides[:: 1 if round % 2 else -1]:
            samples[side].append(await side(round))
    ours, base = (median(samples[side]) * 1000 for side in sides)
    print(f"{title}: {ours:.1f} ms against {base:.1f} ms, {ours / base:.3f}x (n={rounds})")


async def latency(rig: Rig):
    """A fresh pair of threads every 20 turns keeps histories short, and alike."""

    async def measure(title, text):
        def scope(round):
            return f"{text[0]}{round // 20}"

        for round in range(0, 100, 20):
            await rig.through_peer(scope(round), text)
            await rig.directly(scope(round), text)
        await compare(
            title,
            100,
            lambda round: timed(rig.through_peer(scope(round), text)),
            lambda round: timed(rig.directly(scope(round), text)),
        )

    await measure("DM to reply", "Hello.")
    await measure("With one command", "Run a command.")
    await measure("With one patch", "Make a patch.")


async def large(rig: Rig):
    """A repository of 50,000 files of 4 kB, in one commit."""
    for number in range(50_000):
        put(rig.peer.workspace / f"src/{number // 100}/{number}.txt", os.urandom(2000).hex())
    git(rig.peer.workspace, "config", "gc.auto", "0")  # Or it would race the one below.
    repository(rig.peer.workspace)
    git(rig.peer.workspace, "gc")

    def command(scope):
        return timed(rig.through_peer(f"large{scope}", "Run a command."))

    report("The peer's first command", [await command(0)])
    report("Another scope's first command", [await command(scope) for scope in (1, 2, 3)])
    report("A later turn with a command", [await command(0) for _ in range(10)])


async def parallel(rig: Rig):
    async def all_at_once(ask, round):
        async with anyio.create_task_group() as tasks:
            for scope in range(32):
                tasks.start_soon(
                    ask, f"parallel{round // 2}_{scope}", "Take a second. Run a command."
                )

    async def measure(ask, round):
        if round % 2 == 0:  # Not timed: it starts the threads.
            await all_at_once(ask, round)
        return await timed(all_at_once(ask, round))

    await compare(
        "32 scopes at once",
        8,
        lambda round: measure(rig.through_peer, round),
        lambda round: measure(rig.directly, round),
    )


async def memory(rig: Rig):
    """Eight scopes at a time, each with two bursts of five messages. One in two runs a command."""

    async def converse(scopes):
        for scope in scopes:
            for text in ("Hello.", "Run a command." if scope % 2 else "Hello."):
                for answered in [await rig.send(f"memory{scope}", text) for _ in range(5)]:
                    await answered.wait()

    for first in range(0, 2000, 200):
        scopes, began = iter(range(first, first + 200)), time.perf_counter()
        async with anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(converse, scopes)
        each = (time.perf_counter() - began) / 2000 * 1000
        await anyio.sleep(3)  # Codex unloads after a delay.
        peer = psutil.Process(rig.peer.pid)
        family = [peer, *peer.children(recursive=True)]
        together = sum(process.memory_full_info().pss for process in family)
        print(
            f"After {first + 200} scopes: peer's RSS {peer.memory_info().rss / 1e6:.1f} MB; "
            f"PSS of all {len(family)} processes {together / 1e6:.0f} MB, "
            f"{sum(process.num_fds() for process in family)} descriptors; {each:.1f} ms a message"
        )


async def disk(rig: Rig):
    """Three turns each. The first 100 scopes fill the databases' write-ahead logs."""

    async def used_after(scopes):
        for scope in scopes:
            for _ in range(3):
                await rig.through_peer(f"disk{scope}")
        return sum(path.lstat().st_blocks * 512 for path in rig.peer.state_dir.rglob("*"))

    before, after = await used_after(range(100)), await used_after(range(100, 300))
    print(f"Disk for a scope that only talks: {(after - before) / 200 / 1000:.0f} kB")


async def start(rig: Rig):
    async def peer(_):
        await rig.peer.stop()
        return await timed(rig.peer.start())

    async def bare(_):
        await anyio.sleep(REST)
        began, env = time.perf_counter(), {"CODEX_HOME": str(rig.bare_home)}
        argv = [sys.executable, "-c", BARE_START, CODEX_BIN]
        async with await anyio.open_process(argv, env=env) as process:
            await process.stdout.receive()
            return time.perf_counter() - began

    await compare("Start to online", 20, peer, bare)


async def idle(rig: Rig):
    await rig.through_peer("idle")
    processes = {"peer": psutil.Process(rig.peer.pid), "Codex": rig.peer.app_server()}
    await anyio.sleep(5)
    before = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
    await anyio.sleep(60)
    for name, process in processes.items():
        print(f"Idle {name}: {(sum(process.cpu_times()[:2]) - before[name]) / 60:.2%} of a core")


async def control(rig: Rig):
    steers, cancels = [], []
    for round in range(20):
        scope = f"control{round}"
        await rig.send(scope, "Hold this.")
        await (await rig.model.asked()).stalls()
        await anyio.sleep(REST)
        began = time.perf_counter()
        await rig.send(scope, "Hold this. Run for ever.")
        request = await rig.model.asked("Run for ever.")
        steers.append(time.perf_counter() - began)
        request.runs("sleep 1006")
        await eventually(lambda: rig.peer.runs("sleep 1006"))
        cancels.append(await timed(rig.through_peer(scope, "/cancel")))
        await eventually(lambda: not rig.peer.runs("sleep 1006"))
    report("Steer to model", steers)
    report("Cancel to stopped", cancels)


async def restart(rig: Rig):
    answers, stops = [], []
    for round in range(10):
        for how in (signal.SIGKILL, signal.SIGTERM):
            answered = await rig.send(f"restart{round}", "Hold this.")
            (await rig.model.asked()).runs("sleep 1007")
            await eventually(lambda: rig.peer.runs("sleep 1007"))
            stopped_in = await timed(rig.peer.stop(how))
            began = time.perf_counter()
            await rig.peer.start()
            (await rig.model.asked()).says("Done.")
            await answered.wait()
            if how == signal.SIGKILL:
                answers.append(time.perf_counter() - began)
            else:
                stops.append(stopped_in)
    report("Start after a kill mid-turn, to the answer", answers)
    report("SIGTERM mid-turn, to the exit", stops)


async def first_command(rig: Rig, rounds):
    async def measure(ask, round):
        await rig.settle()
        return await timed(ask(f"first{round}", "List the files."))

    await rig.directly("warm", "List the files.")
    report(
        "The peer's very first command", [await timed(rig.through_peer("warm", "List the files."))]
    )
    sides = (partial(measure, rig.through_peer), partial(measure, rig.directly))
    await compare("A new conversation's first command", rounds, *sides)


async def copy_disk(rig: Rig, rounds):
    """What all conversations share is made for the first, which is left out."""

    async def used_after(scopes):
        for scope in scopes:
            await rig.through_peer(f"copy{scope}", "List the files.")
        await rig.settle()
        return await size_of([rig.peer.state_dir])

    before, after = await used_after([0]), await used_after(range(1, rounds + 1))
    tracked = sum(512 * path.stat().st_blocks for path in tracked_files(rig.bare_project))
    print(
        f"Disk for a conversation with a copy: {(after - before) / rounds / 1e6:.1f} MB, against "
        f"{tracked / 1e6:.1f} MB of tracked files; {before / 1e6:.0f} MB in all for the first"
    )


async def turn_after(rig: Rig, rounds, title, act):
    """Before each turn the operator does `act` in that side's folder."""

    async def measure(ask, folder, _):
        act(folder)
        return await timed(ask("turns", "List the files."))

    ours = partial(measure, rig.through_peer, rig.peer.workspace)
    bare = partial(measure, rig.directly, rig.bare_project)
    for round in range(2):  # Not timed: these make the copy and the threads.
        await ours(round)
        await bare(round)
        await rig.settle()
    await compare(f"A turn with a command, {title}", 2 * rounds, ours, bare)


async def untouched(rig: Rig, rounds):
    await turn_after(rig, rounds, "the project untouched", lambda folder: None)


async def after_status(rig: Rig, rounds):
    await turn_after(rig, rounds, "after `git status`", lambda folder: git(folder, "status"))


async def after_edit(rig: Rig, rounds):
    name = tracked_files(rig.bare_project)[-1].relative_to(rig.bare_project)

    def edit(folder):
        with (folder / name).open("a") as file:
            file.write("\n")

    await turn_after(rig, rounds, "after an edit", edit)


async def commit(long: Rig, rounds, short: Rig):
    async def measure(rig, _):
        await rig.through_peer("commit", "Make a patch.")
        return await timed(rig.through_peer("commit", "/commit Add a file"))

    for each in (long, short):
        await measure(each, 0)
        await each.settle()
    sides = (partial(measure, long), partial(measure, short))
    await compare("/commit on a long history, against one commit", rounds, *sides)
    for each in (long, short):
        made = git(each.peer.workspace, "rev-list", "--count", "HEAD..codex/add-a-file")
        assert int(made) == rounds + 1


async def watching(rig: Rig, rounds):
    """Each round is 3 s."""
    for scope in range(16):
        await rig.through_peer(f"server{scope}", "Start a server.")
    async with AsyncExitStack() as others:
        for _ in range(300):
            other = await others.enter_async_context(
                await anyio.open_process(["sleep", "1009"], stdin=None, stdout=None, stderr=None)
            )
            others.callback(other.kill)
        await anyio.sleep(10)
        before, began = rig.cpu_time(), time.perf_counter()
        await anyio.sleep(3 * rounds)
        share = (rig.cpu_time() - before) / (time.perf_counter() - began)
    family = psutil.Process(rig.peer.pid).children(recursive=True)
    assert sum(process.cmdline() == ["sleep", "1008"] for process in family) == 16
    print(f"Watching 16 sleeping servers, among 300 other processes: {share:.1%} of a core")


ON_ONE_FILE = (latency, large, parallel, memory, disk, start, idle, control, restart)
ON_A_PROJECT = {
    first_command: MID,
    copy_disk: MID,
    untouched: MANY_FILES,
    after_status: MANY_FILES,
    after_edit: MANY_FILES,
    commit: LONG_HISTORY,
    watching: MID,
}
MEASURES = {measure.__name__: measure for measure in (*ON_ONE_FILE, *ON_A_PROJECT)}


async def run(options):
    print(f"{platform.platform()}, {psutil.cpu_count()} cores, Python {platform.python_version()}")
    fresh = partial(rig, overlays=not options.no_overlays)
    for measure in map(MEASURES.get, options.measures or MEASURES):
        if measure in ON_ONE_FILE:
            async with fresh() as ready:
                await measure(ready)
            continue
        if options.project:
            project, one_commit = Real(options.project), Real(options.project, has_history=False)
        else:
            project = ON_A_PROJECT[measure].scaled(options.scale)
            one_commit = replace(project, commits=1)
        print(f"On {project}{', without overlays' if options.no_overlays else ''}:")
        async with fresh(project) as ready:
            if measure is commit:
                async with fresh(one_commit) as other:
                    await commit(ready, options.rounds, other)
            else:
                await measure(ready, options.rounds)


def repository_at(text):
    if not (path := Path(text).resolve()).joinpath(".git").is_dir():
        raise argparse.ArgumentTypeError(f"{text} has no .git folder")
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", choices=[*MEASURES, []])
    parser.add_argument("--no-overlays", action="store_true", help="copy dependencies instead")
    on_a_project = parser.add_argument_group("for first_command and the measures after it")
    on_a_project.add_argument("--project", type=repository_at, help="a real one, which is copied")
    on_a_project.add_argument("--scale", type=float, default=1, help="of the generated projects")
    on_a_project.add_argument("--rounds", type=int, default=10)
    anyio.run(run, parser.parse_args())
