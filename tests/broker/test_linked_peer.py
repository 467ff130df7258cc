"""A second peer on the host, which has joined with the token that `link` prints."""

import mesh
from mesh import Member
from mesh.removals import REMOVALS
from tests.broker.hosting import hosting, token_session
from tests.support.broker import nats_server
from tests.support.peer import Teammate


async def test_it_ends_the_work_of_the_removed(open_team, model, folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "machine"))
    peer = await open_team.peer(start=False)

    async def asks(name):
        async with mesh.connect(await host.invite(name), Member(name)) as client:
            await Teammate(client, open_team).says(f"Work for {name}.")

    async with hosting(nats_server(), folder / "host") as host:
        await peer.start(access=host.record.access)
        async with token_session(host.record.access) as session:
            await session.send(REMOVALS, b"Not a list.")
        await asks("eve")
        request = await model.asked("Work for eve.")
        await host.revoke("eve")
        await request.dropped()

        await asks("mallory")
        await model.asked("Work for mallory.")
        await peer.stop()
        await host.revoke("mallory")
        await peer.start()
        await asks("ada")
        assert "Work for ada." in (await model.asked()).prompt
        await peer.stop()
