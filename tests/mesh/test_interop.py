"""The specification's interop scenario, on every kind of mesh."""

import mesh
from tests.mesh.helpers import joined, receive, say, sees, soon

BACKEND = mesh.Channel("team.backend")


async def test_two_peers_meet_post_write_and_hand_out_work(any_space):
    async with (
        joined(any_space, "alice", role="planner", channels=["team.backend"]) as alice,
        joined(any_space, "Bob", role="reviewer", channels=["team.backend"]) as bob,
        alice.present(),
        bob.present(),
    ):
        await sees(alice, lambda roster: len(roster.peers()) == 2)
        assert alice.roster.resolve("bob") == bob.principal

        sent = await say(alice, BACKEND, "Can you review this?", mentions=["@BOB"])
        post = await receive(bob.posts())
        assert (post.message, post.sender, post.address) == (sent, alice.principal, BACKEND)
        assert post.mentions_us
        assert post.source == "live"

        await say(alice, bob, "Direct note.", context_id="ctx-1", mentions=["bob"])
        note = await receive(bob.inbox())
        assert (note.source, note.address) == ("inbox", mesh.Direct(bob.principal))
        assert (note.message.context_id, note.message.sender.role) == ("ctx-1", "planner")
        assert not note.mentions_us

        await say(alice, mesh.Role("reviewer"), "Anyone?")
        request = await soon(bob.next_anycast())
        assert (request.source, request.address) == ("anycast", mesh.Role("reviewer"))
        await request.ack()

    async with joined(any_space, "carol", channels=["team.backend"]) as carol:
        earlier = await receive(carol.posts())
        assert (earlier.message, earlier.source, earlier.sequence) == (sent, "history", 1)
        assert carol.joined_at == 1
    assert await any_space.stored("TASK") == []
