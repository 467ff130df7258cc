"""The measures that depend on the project, of which each side has a twin."""

import time
from collections import defaultdict
from contextlib import AsyncExitStack
from functools import partial

import anyio
import psutil

from connector_codex.system.disk import size_of
from smoke.bench.projects import tracked_files
from smoke.bench.rig import Rig
from smoke.bench.timing import compare, report, timed
from tests.support.machine import git


async def warm(rig: Rig, rounds):
    """The operator runs `git status` before each turn."""
    for title, text in {
        "A warm turn": "Hello.",
        "A warm turn with a command": "List the files.",
        "A warm turn with a patch": "Make a patch.",
    }.items():
        await _turns(rig, 4 * rounds, title, text, _run_git_status)


async def untouched(rig: Rig, rounds):
    title = "A turn with a command, the project untouched"
    await _turns(rig, 2 * rounds, title, "List the files.", lambda folder: None)


async def after_status(rig: Rig, rounds):
    title = "A turn with a command, after `git status`"
    await _turns(rig, 2 * rounds, title, "List the files.", _run_git_status)


async def after_edit(rig: Rig, rounds):
    name = tracked_files(rig.bare_project)[-1].relative_to(rig.bare_project)

    def edit(folder):
        with (folder / name).open("a") as file:
            file.write("\n")

    await _turns(rig, 2 * rounds, "A turn with a command, after an edit", "List the files.", edit)


async def _turns(rig: Rig, rounds, title, text, act):
    """Before each turn the operator does `act` in that side's folder."""
    scope = rig.new_scope()

    async def measure(ask, folder, _):
        act(folder)
        return await timed(ask(scope, text))

    ours = partial(measure, rig.through_peer, rig.peer.workspace)
    bare = partial(measure, rig.directly, rig.bare_project)
    for ask in (rig.through_peer, rig.directly):  # Not timed: it makes the copy and the threads.
        await ask(scope, "List the files.")
    await rig.settle()
    await compare(title, rounds, ours, bare)


def _run_git_status(folder):
    git(folder, "status")


async def parallel(rig: Rig, rounds):
    scopes = [rig.new_scope() for _ in range(32)]

    async def all_at_once(ask):
        async with anyio.create_task_group() as tasks:
            for scope in scopes:
                tasks.start_soon(ask, scope, "Take a second. List the files.")

    async def measure(ask, _):
        return await timed(all_at_once(ask))

    sides = (partial(measure, rig.through_peer), partial(measure, rig.directly))
    await compare("32 new scopes at once", 1, *sides)
    await rig.settle()
    await compare("32 warm scopes at once", rounds, *sides)


async def commands(rig: Rig, rounds):
    """Each round changes one tracked file, in the scope's copy and in bare Codex's twin."""
    scope, twin = rig.new_scope(), rig.bare_project
    name = tracked_files(twin)[-1].relative_to(twin)
    who = ("-c", "user.name=Operator", "-c", "user.email=operator@example.invalid")

    async def edit(ask):
        await ask(scope, f"Add a line to `{name}`.")

    async def ours(command, _):
        await edit(rig.through_peer)
        return await timed(rig.through_peer(scope, command))

    async def plain(arguments, _):
        await edit(rig.directly)
        return await timed(anyio.run_process(["git", *who, *arguments], cwd=twin))

    await ours("/commit Add a line", 0)
    await rig.settle()
    for command, arguments in {"/diff": ["diff"], "/commit More": ["commit", "-amMore"]}.items():
        title = f"{command.split()[0]}, against plain git"
        await compare(title, rounds, partial(ours, command), partial(plain, arguments))

    samples = defaultdict(list)
    for _ in range(rounds):
        await edit(rig.through_peer)
        git(rig.peer.workspace, "commit", "--allow-empty", "-m", "Move on")
        for command in ("/status", "/list", f"/get {name}", "/get --patch", "/sync", "/discard"):
            samples[command].append(await timed(rig.through_peer(scope, command)))
    samples["/new"].append(await timed(rig.through_peer(scope, "/new")))
    for command, times in samples.items():
        report(command, times)


async def ask(rig: Rig, rounds):
    """Both are programs, timed from their start to their exit."""

    async def measure(run, text, _):
        if text != "Hello.":
            await rig.settle()
        return await timed(run(text))

    for title, text in {"": "Hello.", ", with a command": "List the files."}.items():
        sides = (partial(measure, rig.ask_new, text), partial(measure, rig.codex_exec, text))
        await compare(f"`ask --new` against `codex exec`{title}", rounds, *sides)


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
