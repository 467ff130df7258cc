"""The event plane, as its readers find it."""

import anyio
import pytest

import mesh
from tests.mesh.helpers import events, joined, receive, say, soon
from tests.support.broker import Broker
from tests.support.editor import Dashboard, presence_of
from tests.support.space import OpenSpace
from tests.support.waiting import eventually


async def test_runs_arrive_whole_and_one_at_a_time_however_small_the_brokers_limit(folder):
    text = 'a\n\x01é😀"' * 3000
    with Broker(folder, "max_payload: 4096") as broker:
        async with OpenSpace(broker) as space, joined(space, "ada") as ada:
            async with ada.events() as plane:
                run = plane.start("t")
                with pytest.raises(mesh.Invalid, match="cannot nest"):
                    plane.start("t")
                run.result(run.call("Bash"), failed=True)
                run.say(text)
                run.end()
                run.say("Too late.")
                for ending in ("interrupt", "error", "unstated"):
                    plane.start("u", "channel").end(ending)
                await soon(plane.flush())
                plane.start("t").say("Left open.")
            first, *rest = await Dashboard(space, ada.principal).runs()
    assert (first.messages, first.calls, first.ending) == ([text], [("Bash", True)], "success")
    assert 10 < first.frames < 20
    assert [run.ending for run in rest] == ["interrupt", "error", "unstated", "error"]


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("frame", [0, 1, 2])
async def test_the_next_start_ends_a_run_that_a_crash_cut(
    space, folder, monkeypatch, frame, stored
):
    """Just before or after the broker stores any frame, of which one ends inside a message."""
    admitted, log, store, sent = await space.admit("ada"), folder / "log", mesh.layout.store, []

    async def die(*frame_and_all):
        sent.append(frame_and_all)
        if len(sent) <= frame + stored:
            await store(*frame_and_all)
        if len(sent) > frame:
            raise OSError

    async with mesh.connect(*admitted) as ada:
        with monkeypatch.context() as patched:
            patched.setattr("mesh.layout.store", die)
            async with ada.events(log) as plane:
                run = plane.start("t")
                await soon(plane.flush())
                run.say("x" * 1_100_000)
                run.end()
                await soon(plane.flush())
        for _ in range(2):
            async with ada.events(log) as plane:
                plane.start("t").end()
    runs = await Dashboard(space, ada.principal).runs()
    assert [run.ending for run in runs] == ["success" if frame == 2 else "error", *["success"] * 2]


async def test_events_outlast_an_outage_and_a_full_disk(space, folder):
    (folder / "log.draft").symlink_to("/dev/full")
    async with joined(space, "ada") as ada, ada.events(folder / "log") as plane:
        space.broker.stop()
        await eventually(lambda: not ada.connected)
        plane.start("t").end()
        await anyio.lowlevel.checkpoint()
        space.broker.start()
        await soon(plane.flush())
        assert [run.ending for run in await Dashboard(space, ada.principal).runs()] == ["success"]


async def test_event_channels_are_neither_heard_nor_listed_nor_posted_to(any_space):
    async with (
        joined(any_space, "ada", channels=[">"]) as ada,
        joined(any_space, "bob", channels=[">"]) as bob,
        ada.events() as plane,
    ):
        await any_space.register(plane.channel, description="Ada's events")
        live = bob.posts(bob.joined_at)
        plane.start("t").end()
        await soon(plane.flush())
        await say(ada, mesh.Channel("events.standup"), "Plain chat.")
        assert (await receive(live)).message.text == "Plain chat."
        async with joined(any_space, "eve", channels=[">"]) as eve:
            assert (await receive(eve.posts(0))).message.text == "Plain chat."
        assert plane.channel not in [channel.name for channel in await ada.describe_channels()]
        with pytest.raises(mesh.Denied):
            await say(ada, mesh.Channel(plane.channel), "Hello.")


async def test_a_plane_without_its_grant_stops_and_the_rest_goes_on(auth_space, logs):
    async with joined(auth_space, "bob", may_post=["general"]) as bob:
        with pytest.raises(mesh.Denied, match="may not post events"):
            bob.events()
        # In user mode only the broker knows.
        admitted = await auth_space.admit("ada", may_post=["general"], user_mode=True)
        async with mesh.connect(*admitted) as ada, ada.events() as plane, ada.present():
            record = await presence_of(auth_space, ada.principal)
            assert record["card"]["meta"] == {"ai.cotal.events": "on"}
            plane.start("t").end()
            await soon(plane.flush())
            assert (plane.is_on, len(events(logs, "mesh.events_stopped"))) == (False, 1)
            await say(ada, bob, "Still here.")
            assert (await receive(bob.inbox())).message.text == "Still here."

            async def says_off():
                record = await presence_of(auth_space, ada.principal)
                return record["card"]["meta"] == {"ai.cotal.events": "off"}

            await eventually(says_off)
