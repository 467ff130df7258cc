"""The measures that do not depend on the project, taken on a repository of one file."""

import signal
import sys
import time
from contextlib import suppress
from itertools import pairwise

import anyio
import psutil

from smoke.bench.rig import Rig
from smoke.bench.timing import REST, compare, report, timed
from tests.support.model import CODEX_BIN
from tests.support.waiting import eventually

BARE_START = """
import anyio, nats, structlog, subprocess, sys
from pydantic import BaseModel
codex = subprocess.Popen([sys.argv[1], "app-server"], stdin=-1, stdout=-1, stderr=-3, bufsize=0)
codex.stdin.write(b'{"id":1,"method":"initialize","params":{"clientInfo":{"name":"a","version":"0"}}}\\n')
codex.stdout.readline()
print("up", flush=True)
"""


async def memory(rig: Rig):
    """Eight scopes at a time, each with one message. One in ten runs a command."""

    async def converse(scopes):
        for scope in scopes:
            await rig.through_peer(f"memory{scope}", "Hello." if scope % 10 else "Run a command.")

    for first, last in pairwise((0, 200, *range(2000, 10_001, 2000))):
        scopes, began = iter(range(first, last)), time.perf_counter()
        async with anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(converse, scopes)
        each = (time.perf_counter() - began) / (last - first) * 1000
        await anyio.sleep(3)  # Codex unloads after a delay.
        peer = psutil.Process(rig.peer.pid)
        family = [peer, *peer.children(recursive=True)]
        together = descriptors = 0
        for process in family:
            with suppress(psutil.NoSuchProcess):
                together += process.memory_full_info().pss
                descriptors += process.num_fds()
        print(
            f"After {last} scopes: peer's RSS {peer.memory_info().rss / 1e6:.1f} MB; "
            f"PSS of all {len(family)} processes {together / 1e6:.0f} MB, "
            f"{descriptors} descriptors; {each:.1f} ms a scope"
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
