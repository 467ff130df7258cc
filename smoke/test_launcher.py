"""The command that the extension builds, run and judged as the official manager would."""

import json
from pathlib import Path

import anyio
import pytest

import mesh
from mesh import Direct
from tests.support.editor import Dashboard
from tests.support.launcher import Launcher
from tests.support.machine import put
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.slow

SIGKILL_AFTER = 3


async def seen(client, principal, *, online):
    with anyio.fail_after(PATIENCE):
        while True:
            presence = client.roster.get(principal)
            if presence and (presence.status != "offline") == online:
                return presence
            await client.roster.changed()


async def test_a_spawned_peer_is_ready_by_presence_and_stops_in_time(user, any_space, model):
    access, seat = await any_space.admit("rita")
    options = {"name": "rita", "servers": access.servers[0]}
    options |= {"id": seat.actor, "lifecycleUid": seat.lifecycle_uid}
    has_events = access.authenticated
    options |= {"prompt": "Greet the bittern \ud83d", "events": has_events}
    options["eventsRequired"] = has_events
    if access.authenticated:
        options["creds"] = str(access.auth.path)
    (user.workspace / "rita.md").write_text("---\nname: rita\n---\nSpeak like a heron.\n")
    launcher = await Launcher(user).add_extension()
    launch = await launcher.build_launch(
        options | {"configPath": "rita.md", "variant": "low", "envAllow": ["PYTHONPATH"]},
        env={"CODEX_HOME": str(model.profile(user.home))},
    )
    principal = any_space.principal(seat)

    user.env = launch["env"]
    async with (
        mesh.connect(*await any_space.admit("manager", kind="endpoint")) as manager,
        user.starts(*launch["args"], program=[launch["command"]], terminal=True) as peer,
    ):
        await seen(manager, principal, online=True)
        *_, record = await any_space.stored_raw("KV_cotal_presence_main")
        assert json.loads(record["data"])["lifecycleUid"] == seat.lifecycle_uid
        assert not Path(launch["env"]["COTAL_LAUNCH_MATERIAL"]).parent.exists()

        assert "bittern" not in json.dumps(launch)
        (await model.asked("Greet the bittern")).says("Boom\x1b.")
        if has_events:
            [run] = await Dashboard(any_space, principal).ended(1)
            assert run.messages == ["Boom\x1b."]
        else:
            await peer.shows("Boom\ufffd.")

        await manager.publish(manager.compose(Direct(principal), "Hello"))
        request = await model.asked("Hello")
        assert "Speak like a heron." in request.instructions
        assert request.body["reasoning"]["effort"] == "low"

        peer.process.terminate()
        with anyio.fail_after(SIGKILL_AFTER):
            assert await peer.process.wait() == 0
        await seen(manager, principal, online=False)


async def test_the_official_clis_connector_command_serves_and_passes_a_stop_on(user, space, model):
    launcher = await Launcher(user).add_extension()
    flags = ("--link", mesh.Link(space.access), "--codex-home", model.profile(user.home))
    async with (
        mesh.connect(*await space.admit("ada", kind="endpoint")) as ada,
        user.starts(
            *("connector", "codex-app-server", *flags),
            program=launcher.program,
            env={"COTAL_ID": "bo"},
        ) as cotal,
    ):
        await seen(ada, "local.bo", online=True)
        cotal.process.terminate()
        assert (await cotal.ends()).code == 0
        await seen(ada, "local.bo", online=False)


async def test_one_name_spawned_in_two_folders_works_in_each(user, auth_space, model):
    launcher = await Launcher(user).add_extension()
    codex_home = {"CODEX_HOME": str(model.profile(user.home))}
    async with mesh.connect(*await auth_space.admit("ada", kind="endpoint")) as ada:
        await ada.publish(ada.compose(mesh.Role("qa"), "Not for one who may only hand it on."))
        for word, other in (("walrus", "heron"), ("heron", "walrus")):
            project = put(user.home / word / "animal", f"a {word}").parent
            access, seat = await auth_space.admit("rita", role="qa")
            options = {"name": "rita", "servers": access.servers[0], "creds": str(access.auth.path)}
            launch = await launcher.build_launch(options, env=codex_home)
            async with user.starts(
                *launch["args"], program=[launch["command"]], env=launch["env"], cwd=project
            ) as peer:
                presence = await seen(ada, auth_space.principal(seat), online=True)
                await ada.publish(ada.compose(Direct(presence.card.id), f"Find the {word}."))
                (await model.asked(f"Find the {word}.")).runs("cat animal")
                assert other not in (await model.asked(f"a {word}")).everything
                status = await user.runs("status", "--name", "rita", cwd=project)
                peer.process.terminate()
                await peer.ends()
            assert (presence.card.role, presence.card.id in status.out) == (None, True)
        queue = await auth_space.api("CONSUMER.INFO.TASK_main.svc_qa")
        assert queue["delivered"]["consumer_seq"] == 0
