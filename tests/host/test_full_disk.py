"""A real disk fills under the peer. Whatever it was doing, the request is kept and answered."""

import shutil
from contextlib import suppress
from dataclasses import replace

import anyio
import pytest
from structlog.testing import capture_logs

from tests.runtime.sandbox.apart import SMALL_DISK, apart
from tests.support.machine import put, repository
from tests.support.peer import COMMAND, answering
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

MB = 2**20
FILLER = SMALL_DISK / "filler"


def fill(leaving=0):
    """Codex may be writing too."""
    with FILLER.open("ab", buffering=0) as file, suppress(OSError):
        while shutil.disk_usage(SMALL_DISK).free > leaving:
            file.write(bytes(MB // 4))


def says_it_is_full(presence):
    return presence.condition and "disk is full" in (presence.condition.message or "")


async def on_the_small_disk(team, **options):
    repository(team.workspace)
    peer = await team.peer(start=False, **options)
    peer.state_dir = SMALL_DISK / "state"
    codex = replace(peer.settings.codex, state_dir=peer.state_dir)
    peer.settings = replace(peer.settings, codex=codex)
    return peer


@apart
async def test_a_request_outlasts_a_full_disk_at_each_step(open_team):
    team, model = open_team, open_team.model
    peer = await on_the_small_disk(team)
    await peer.start()
    alice, bob = await team.person(), await team.person("bob")
    write_ahead, sizes = peer.state_dir / "journal.sqlite-wal", [0]
    while len(sizes) < 5 or sizes[-5] != sizes[-1]:  # Until it is reused, and needs no more disk.
        await alice.catches_up()
        sizes.append(write_ahead.stat().st_size)

    async def is_kept_until_there_is_room(person, ask):
        await person.sees(peer, says_it_is_full)
        assert not [heard for heard in person.about(ask) if heard.outcome]
        FILLER.unlink()

    fill()  # At admission, of a scope that needs a new thread.
    ask = await alice.says("Remember the walrus.")
    await is_kept_until_there_is_room(alice, ask)
    (await model.asked("walrus")).says("I will.")
    assert (await alice.outcome_of(ask)).text == "I will."

    ask = await bob.says("Write it down.")
    request = await model.asked("Write it down.")
    fill()  # In mid-turn, with a copy to be made.
    request.runs("echo words >note")
    await is_kept_until_there_is_room(bob, ask)
    (await model.asked("may be partly done")).runs("echo words >note; cat note")
    (await model.asked("words")).says("Written.")
    assert (await bob.outcome_of(ask)).text == "Written."

    ask = await alice.says("What was it?")
    request = await model.asked("What was it?")
    fill()  # At the reply, which Codex cannot save either.
    model.script = answering("A walrus. " * 5000)
    await model.script(request)
    await alice.sees(peer, says_it_is_full)
    team.space.broker.stop()  # It may well have been on the same disk.
    with capture_logs() as logs:
        await is_kept_until_there_is_room(alice, ask)
        await eventually(lambda: "peer.rejoin_delayed" in str(logs))
    team.space.broker.start()
    assert (await alice.outcome_of(ask)).text.startswith("A walrus.")

    await alice.outcome_of(await alice.says("And now?"))
    assert "Remember the walrus." in model.requests[-1].everything
    await peer.has_settled_all()


@apart
async def test_a_peer_that_starts_and_logs_on_a_full_disk_waits_for_room(open_team):
    peer, alice = await open_team.process(start=False), await open_team.person()
    peer.state_dir, log = SMALL_DISK / "state", SMALL_DISK / "log"
    peer.prefix = ["sh", "-c", f'exec "$@" 2>{log}', "sh"]
    open_team.model.script = answering("Here.")
    ask = await alice.says("Are you there?")
    fill()
    up = await anyio.run_process(
        [COMMAND, "up", f"--state-dir={peer.state_dir}"], cwd=peer.workspace, check=False
    )
    assert b"is full. Free some space." in up.stderr

    await peer.start(wait=False)
    await eventually((peer.state_dir / "peer.lock").exists)
    FILLER.unlink()

    assert (await alice.outcome_of(ask)).text == "Here."


@apart
async def test_a_copy_that_does_not_fit_waits_for_room_and_holds_up_nobody(open_team):
    team, model = open_team, open_team.model
    peer = await on_the_small_disk(team, max_turns=1)
    repository(team.workspace, {"large": "x" * 20 * MB, ".gitignore": "node_modules\n"})
    await peer.start()
    alice, bob = await team.person(), await team.person("bob")
    ask = await alice.says("How large is it?")
    request = await model.asked()
    fill(leaving=18 * MB)

    request.runs("du -m large")
    await alice.hears("no room")
    other = await bob.says("Hello.")
    (await model.asked("Hello.")).says("Hello to you.")
    await bob.outcome_of(other)
    FILLER.unlink()

    (await model.asked("20\tlarge")).says("20 MB.")
    assert (await alice.outcome_of(ask)).text == "20 MB."

    await peer.restart()  # Or else stopping the sandbox would free its ballast.
    put(team.workspace / "node_modules/new.js")
    fill(leaving=8 * MB)
    ask = await alice.says("Use the new dependency.")
    (await model.asked("no room to copy them")).says("I cannot yet.")
    assert (await alice.outcome_of(ask)).text == "I cannot yet."
