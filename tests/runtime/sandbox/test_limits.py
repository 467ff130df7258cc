"""A scope that takes too much memory, disk or processes pays for it alone."""

import os
import shutil
from pathlib import Path

import psutil
import pytest

from connector_codex.runtime.sandbox import limits, sandbox
from connector_codex.runtime.sandbox.overlay import MountNamespace, Overlay
from connector_codex.runtime.sandbox.processes import Processes
from connector_codex.system.processes import Invocation, spawn
from tests.runtime.sandbox.apart import SMALL_DISK, apart
from tests.runtime.sandbox.watching import alive, attempt, leave_running, told, works
from tests.support.machine import put
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

MB = 2**20
WAIT = "sleep 600"

HOGS = {
    "one process": "python3 -c 'import time; held = b\"x\" * 80_000_000; time.sleep(600)'",
    "several": "for _ in 1 2 3 4; do setsid "
    "python3 -c 'import time; held = b\"x\" * 20_000_000; time.sleep(600)' & done; wait",
    "files in memory": "head -c 80M /dev/zero >/dev/shm/big",
}

SHARERS = """
import os, subprocess, time
held = b"x" * 25_000_000
for _ in range(8):
    if os.fork() == 0:
        time.sleep(1), os._exit(0)
for _ in range(300):
    subprocess.run(["true"])
for _ in range(8):
    os.wait()
print("built")
"""

THREADS = """
import contextlib, threading, time
threading.stack_size(2**16)
with contextlib.suppress(RuntimeError):
    for _ in range(1100):
        threading.Thread(target=time.sleep, args=[600]).start()
"""


def fill(*paths, size="4M"):
    return "; ".join(f"head -c {size} /dev/zero >{path}" for path in paths)


@pytest.mark.parametrize("hog", HOGS.values(), ids=HOGS)
async def test_too_much_memory_stops_that_scopes_commands_and_no_others(machine, hog):
    async with machine.running(max_memory=60 * MB) as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        hers, his = await leave_running(alice), await leave_running(bob)
        await attempt(alice, hog)
        await told(alice, "more than 60 MB of memory (--max-memory)")
        await eventually(lambda: not alive(hers))
        assert await works(alice)
        assert (set(alive(his)), bob.minder.told) == (his, [])


async def test_past_the_memory_for_all_scopes_the_largest_is_stopped_whoever_grew_last(machine):
    def holding(size):
        return f"""python3 -c 'import time; held = b"x" * {size * MB}; time.sleep(600)'"""

    async with machine.running(max_total_memory=150 * MB) as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        for talk, size in ((alice, 100), (bob, 60)):
            assert alice.minder.told == []
            (await talk.ask()).runs(holding(size), yield_time_ms=250)
            await talk.finish(await talk.model.asked())
        await told(alice, "together passed 150 MB of memory (--max-total-memory)")
        await eventually(lambda: not alice.workspace.sandbox.is_busy)
        assert (bob.workspace.sandbox.is_busy, bob.minder.told) == (True, [])
        assert await works(alice)


async def test_a_command_that_spins_gives_way_and_later_ones_do_not(machine):
    machine.monkeypatch.setattr(limits, "SPINNING", 0.1)
    async with machine.running() as peer:
        talk = await peer.open()
        spin = "until [ $(nice) = 19 ] && ! grep -qsv ' 19$' /proc/self/autogroup; do :; done"
        assert "gave-way" in await talk.run(f"{spin}; echo gave-way")
        machine.monkeypatch.setattr(limits, "SPINNING", 600)
        assert f"nice={min(19, os.nice(0) + 5)}" in await talk.run("echo nice=$(nice)")


async def test_sleeping_servers_share_one_reserve_and_a_look_reads_only_their_own_proc(machine):
    def reserved():
        ours = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
        held = [path.stat() for path in ours if path.readlink().parent == machine.state]
        return sum(file.st_size for file in held if not file.st_nlink)

    async with machine.running() as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        await leave_running(alice), await leave_running(bob)
        with machine.monkeypatch.context() as patch:
            patch.delattr(psutil.Process, "children")
            alice.workspace.sandbox.memory = 0
            await eventually(lambda: alice.workspace.sandbox.memory)
        assert reserved() == limits.RESERVED_SPACE
        await alice.workspace.stop()
        assert reserved() == limits.RESERVED_SPACE
        await bob.workspace.stop()
        assert reserved() == 0


async def test_a_deleted_file_on_an_overlay_counts_while_it_is_open(folder):
    overlay = Overlay(folder / "lower", folder / "upper", folder / "work")
    overlay.lower.mkdir(), overlay.upper.mkdir()
    namespace = await MountNamespace.create([overlay])
    script = f"cd $0; exec 4>a; rm a; {fill('&4')}; echo; sleep 600; true"
    command = Invocation([*namespace.entry, "sh", "-c", script, overlay.upper], os.environ)
    async with spawn(command) as process:
        await process.stdout.receive()
        await eventually(lambda: Processes(process.pid, None, ()).deleted_files() == 4 * MB)
    namespace.close()


@apart
async def test_a_scope_that_takes_the_inodes_is_stopped_while_others_can_still_write(machine):
    state = SMALL_DISK / "state"
    async with machine.running(state_dir=state) as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        await leave_running(bob)
        litter = "for n in $(seq 99); do seq -f /tmp/$n-%g 500 | xargs touch; sleep 0.05; done"
        await attempt(alice, f"{litter}; {WAIT}")
        await told(alice, "more files than the peer's disk has inodes left")
        assert "made" in await bob.run("seq 500 | xargs touch && echo made")
        assert (bob.workspace.sandbox.is_busy, bob.minder.told) == (True, [])
        assert "made" in await alice.run("find /tmp -type f -delete; touch a && echo made")
        assert len(alice.minder.told) == 1


async def test_a_build_that_forks_much_and_shares_its_pages_is_left_alone(machine):
    put(machine.workspace / "build.py", SHARERS)
    async with machine.running(max_memory=70 * MB) as peer:
        talk = await peer.open()
        assert "built" in await talk.run("python3 build.py")
        assert talk.minder.told == []


async def test_too_many_threads_stop_the_scope_and_it_can_go_on(machine):
    put(machine.workspace / "threads.py", THREADS)
    async with machine.running() as peer:
        talk = await peer.open()
        await attempt(talk, "python3 threads.py")
        await told(talk, "more than 1,000 processes and threads")
        assert await works(talk)


async def test_commands_give_way_to_the_peer(machine):
    output = await machine.run("echo nice=$(nice) score=$(cat /proc/self/oom_score_adj)")
    assert f"nice={min(19, os.nice(0) + 5)} score=500" in output


async def test_a_scope_over_its_disk_can_only_delete_and_then_it_can_write_again(machine):
    put(machine.workspace / "dataset", "x" * 12 * MB)  # The project itself is free of charge.
    async with machine.running(max_disk=8 * MB) as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        await alice.run("echo more >>dataset")
        assert (alice.copy / "dataset").stat().st_size > 12 * MB
        assert alice.minder.told == []
        await attempt(alice, fill("big", size="60M"))
        await told(alice, "--max-disk is 8 MB")
        assert (alice.copy / "big").stat().st_size < 30 * MB
        await bob.run(fill("his"))
        assert ((bob.copy / "his").stat().st_size, bob.minder.told) == (4 * MB, [])

        assert "File too large" in await alice.run("echo words >note", "rm big")
        assert (alice.copy / "note").read_text() == ""
        await alice.run("echo words >note")
        assert (alice.copy / "note").read_text() == "words\n"


@apart
async def test_the_disk_limit_counts_files_wherever_and_however_they_are_kept(machine):
    ways = {
        "small": "for n in $(seq 3000); do echo >$n; done",
        "spread": fill("one", "/tmp/two", "~/three"),
        "unreadable": "mkdir shut; exec 4>shut/a 5>shut/b; chmod 0 shut; " + fill("&4", "&5"),
        "deleted": "exec 4>a 5>b; rm a b; " + fill("&4", "&5"),
        "creeping": "for n in $(seq 30); do " + fill("$n", size="300K") + "; sleep 0.05; done",
    }
    async with machine.running(max_disk=8 * MB, state_dir=SMALL_DISK / "state") as peer:
        for name, way in ways.items():
            talk = await peer.open(name)
            assert "survived" not in await attempt(talk, f"{way}; {WAIT}; echo survived")
            assert len(talk.minder.told) == 1, name
            assert "--max-disk is 8 MB" in talk.minder.told[0]


@apart
async def test_a_command_too_quick_for_the_watcher_is_caught_as_its_turn_ends(machine):
    machine.monkeypatch.setattr(sandbox, "TICK", 600)
    async with machine.running(max_disk=8 * MB, state_dir=SMALL_DISK / "state") as peer:
        talk = await peer.open()
        await talk.run(fill("a", "b", "c"))
        assert "--max-disk is 8 MB" in talk.minder.told[0]


async def test_growth_that_hides_behind_what_others_free_is_found(machine):
    machine.monkeypatch.setattr(limits, "spare_space", lambda folder: 2**40)
    async with machine.running(max_disk=8 * MB) as peer:
        talk = await peer.open()
        await attempt(talk, fill("a", "b", "c"))
        await told(talk, "--max-disk is 8 MB")


@apart
async def test_a_disk_that_a_command_fills_keeps_room_for_the_peer_to_start_again(machine):
    state = SMALL_DISK / "state"
    async with machine.running(state_dir=state) as peer:
        alice, bob = await peer.open("alice"), await peer.open("bob")
        await bob.run("true")
        await bob.workspace.stop()
        await attempt(alice, f"{fill('/tmp/a', '/tmp/b', size='100M')}; {WAIT}")
        await told(alice, "the peer's disk is nearly full")
        assert shutil.disk_usage(SMALL_DISK).free > 10 * MB
        assert await works(bob)
    async with machine.running(state_dir=state) as peer:
        alice = await peer.open("alice")
        await alice.run("rm /tmp/a /tmp/b")
        await alice.workspace.stop()
        await alice.run("echo words >note")
        assert (alice.copy / "note").read_text() == "words\n"
