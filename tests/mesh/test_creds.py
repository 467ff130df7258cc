"""Static credentials: what they say, and what happens when they are wrong or change."""

import time
from dataclasses import replace

import pytest

import mesh
from tests.mesh.helpers import events, joined, receive, refusal, say, sees, texts
from tests.mesh.relay import relay_to
from tests.support.broker import authenticated_space
from tests.support.operator import Key, Operator, Seat
from tests.support.waiting import eventually


def mint(folder, *, later=True):
    key = Key()
    seat = Seat("my-space", "local", key.public, "1" * 26, "qa-2", ("a", "b.>"), ("a",), later)
    return Operator().mint(folder / "agent.creds", key, seat.grants()), key


@pytest.mark.parametrize("later", [False, True])
def test_the_grants_name_everything(tmp_path, later):
    path, key = mint(tmp_path, later=later)
    assert mesh.Grants.read(path) == mesh.Grants(
        space="my-space",
        principal=f"local.{key.public}",
        actor=key.public,
        lifecycle_uid="1" * 26,
        roles=("qa-2",),
        readable=("a", "b.>"),
        postable=("a",),
        takes=("qa-2",) * later,
        direct_get=later,
        serves=later,
        backstop=True,
        expires=pytest.approx(time.time() + 24 * 3600, abs=600),
    )


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda text, key: b"", "not a NATS creds file"),
        (lambda text, key: b"\xff\xfe\x00junk", "not a NATS creds file"),
        (lambda text, key: text[text.index(b"-----BEGIN USER") :], "not a NATS creds file"),
        (lambda text, key: text[: text.index(b"-----BEGIN USER")], "not a NATS creds file"),
        (lambda text, key: text.replace(b".eyJ", b".xx"), "not a NATS creds file"),
        (lambda text, key: text.replace(key.seed.encode(), b"SUAA"), "not a NATS creds file"),
        (lambda text, key: text.replace(key.seed.encode(), Key().seed.encode()), "not belong"),
    ],
)
def test_a_broken_file_gets_one_line_that_names_it(tmp_path, spoil, complaint):
    path, key = mint(tmp_path)
    path.write_bytes(spoil(path.read_bytes(), key))
    with pytest.raises(mesh.Invalid, match=complaint) as raised:
        mesh.Grants.read(path)
    assert str(path) in str(raised.value)
    assert key.seed not in str(raised.value)


def test_a_missing_file_and_one_that_is_not_an_agents_are_told_apart(tmp_path):
    with pytest.raises(mesh.Invalid, match="No such file"):
        mesh.Grants.read(tmp_path / "admin.creds")
    with pytest.raises(mesh.Invalid, match="no Cotal agent's grants"):
        mesh.Grants.read(Operator().mint(tmp_path / "admin.creds", Key()))


async def test_a_file_saved_on_windows_and_a_name_are_enough_to_join(auth_space):
    access, member = await auth_space.admit("ada", role="qa", may_read=["dev"], may_post=["ops"])
    path = access.auth.path
    path.write_text("\n" + path.read_text(), "utf-8-sig", newline="\r\n")
    async with mesh.connect(access, mesh.Member("ada")) as ada:
        assert ada.member == replace(member, may_read=("dev",), may_post=("ops",))
        assert (ada.may_post("ops"), ada.may_post("dev")) == (True, False)


async def test_a_setting_that_disagrees_with_the_file_is_an_error(auth_space):
    access, member = await auth_space.admit("ada", channels=["dev"], may_post=["dev"])
    assert "space 'main'" in await refusal(mesh.Invalid, replace(access, space="other"), member)
    for setting, complaint in [
        ({"actor": "other"}, "actor id"),
        ({"lifecycle_uid": "2" * 26}, "lifecycle uid"),
        ({"role": "boss"}, "no role"),
        ({"channels": ("ops",)}, "may not read #ops"),
        ({"may_post": (">",)}, "may not post to #>"),
    ]:
        assert complaint in await refusal(mesh.Invalid, access, replace(member, **setting))


async def test_expired_unprovisioned_and_foreign_credentials_each_say_so(auth_space):
    assert "expired on" in await refusal(mesh.Denied, *await auth_space.admit("a", lifetime=-5))
    unprovisioned = await auth_space.admit("b", provision=False)
    assert "--provision" in await refusal(mesh.MeshError, *unprovisioned)
    assert auth_space.violations == []

    auth_space.operator = Operator()
    assert "refused the login" in await refusal(mesh.Denied, *await auth_space.admit("c"))
    assert "refused the login" in await refusal(mesh.Denied, auth_space.access, mesh.Member("d"))


async def test_a_denial_by_the_broker_is_a_denial_and_not_a_timeout(auth_space):
    async with joined(auth_space, "ada", may_post=["dev"], user_mode=True) as ada:
        with pytest.raises(mesh.Denied, match=r"no grant for cotal\.main\.chat\..*\.Ops"):
            await say(ada, mesh.Channel("Ops"), "hello")
        await say(ada, mesh.Channel("dev"), "hello")


async def test_a_file_re_signed_in_place_is_followed_without_losing_what_we_hold(
    auth_space, logs, monkeypatch
):
    monkeypatch.setattr("mesh.login.LONGEST_WAIT", 0.25)
    access, member = await auth_space.admit("ada", may_post=[])
    auth_space.resign(member, lifetime=600, age=3600)
    async with mesh.connect(access, member) as ada:
        await say(ada, ada, "running")
        running = await receive(ada.inbox())
        auth_space.seats[ada.principal].post = ("dev",)
        auth_space.resign(member)
        await eventually(lambda: events(logs, "mesh.reconnected"))

        await say(ada, mesh.Channel("dev"), "newly allowed")
        await say(ada, ada, "next")
        assert await texts(ada.inbox(), 1) == ["next"]
        await running.ack()
    assert await auth_space.unacked(member) == 1
    assert not events(logs, "mesh.disconnected")


async def test_credentials_that_lapse_are_reported_and_work_again_once_re_signed(auth_space, logs):
    access, member = await auth_space.admit("ada", lifetime=6)
    async with mesh.connect(access, member) as ada:
        await eventually(lambda: "expired on" in str(events(logs, "mesh.unreachable")))
        auth_space.resign(member)
        await say(ada, ada, "back")
        assert await texts(ada.inbox(), 1) == ["back"]


@pytest.mark.parametrize("replacement", ["another identity", "not a NATS creds file"])
async def test_a_file_that_is_no_successor_is_ignored(auth_space, logs, replacement):
    access, member = await auth_space.admit("ada")
    other, _ = await auth_space.admit("eve")
    async with (
        relay_to(auth_space.broker) as relay,
        mesh.connect(relay.reroute(access), member) as ada,
    ):
        text = other.auth.path.read_text()
        access.auth.path.write_text(text if "identity" in replacement else text[:100])
        relay.cut()
        await say(ada, ada, "still ada")
    assert replacement in events(logs, "mesh.creds_ignored")[0]["cause"]


async def test_a_persons_one_shot_credential_sees_the_roster_and_sends(auth_space):
    async with joined(auth_space, "ada") as ada, ada.present():
        async with mesh.connect(auth_space.admit_sender(), mesh.Member("me", "endpoint")) as me:
            await sees(me, lambda roster: roster.get(ada.principal))
            await say(me, ada, "hello")
            await say(me, mesh.Channel("dev"), "hello all")
            assert not me.has_inbox
            with pytest.raises(mesh.Denied, match="no inbox"):
                me.inbox()
        assert (await receive(ada.inbox())).sender == me.principal
    assert auth_space.violations == []


async def test_an_older_mesh_is_asked_for_no_takes():
    async with authenticated_space(later=False) as space, joined(space, "ada", role="qa") as ada:
        await say(ada, mesh.Role("qa"), "task")
        await ada.next_anycast()
        assert (space.daemon.takes, space.violations) == ([], [])


async def test_the_right_to_hand_a_role_on_is_not_a_role(auth_space, logs):
    access, member = await auth_space.admit("ada", role="qa")
    await auth_space.provision(replace(member, role="ops"))
    nameless = replace(member, role=None)

    async def role_of(member):
        async with mesh.connect(access, member) as ada:
            return ada.member.role

    assert await role_of(replace(nameless, role_from_creds=False)) is None

    seat = auth_space.seats[auth_space.principal(member)]
    grants = seat.grants()
    grants["pub"]["allow"] += replace(seat, role="ops").grants()["pub"]["allow"]
    auth_space.operator.mint(access.auth.path, auth_space._keys[member.actor], grants)
    assert [await role_of(replace(member, role=role)) for role in ("qa", "ops")] == ["qa", "ops"]
    assert await role_of(nameless) is None
    assert [event["roles"] for event in events(logs, "mesh.no_role")] == [("qa", "ops")]
    assert "qa or ops" in await refusal(mesh.Invalid, access, replace(member, role="boss"))
