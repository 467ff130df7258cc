"""What we create on an open mesh is what official clients create, to the letter."""

import json

import mesh
from tests.mesh.helpers import consumer_info, receive, say, soon
from tests.support.space import OpenSpace

SECOND = 10**9
BASE = {
    "retention": "limits",
    "storage": "file",
    "discard": "old",
    "num_replicas": 1,
    "max_age": 0,
    "duplicate_window": 120 * SECOND,
    "max_consumers": -1,
    "max_msgs": -1,
    "max_bytes": -1,
    "max_msg_size": -1,
    "max_msgs_per_subject": -1,
    "allow_direct": False,
    "allow_rollup_hdrs": False,
    "deny_delete": False,
    "deny_purge": False,
}
CHAT = {"max_msgs_per_subject": 1000, "allow_direct": True}
COPIES = {"max_msgs_per_subject": 1000, "duplicate_window": 7200 * SECOND}
KV = {"max_msgs_per_subject": 1, "discard": "new", "allow_rollup_hdrs": True, "allow_direct": True}
FLEETING = {"storage": "memory", "max_age": 6 * SECOND, "duplicate_window": 6 * SECOND}
UPSTREAM = {
    "CHAT_main": ("cotal.main.chat.>", CHAT),
    "DM_main": ("cotal.main.inst.>", {}),
    "TASK_main": ("cotal.main.svc.>", {"retention": "workqueue"}),
    "INBOX_main": ("cotal.main.dinbox.>", COPIES),
    "DLV_main": ("cotal.main.dlv.>", COPIES),
    "EVP_main": ("cotal.main.evp.>", CHAT),
    "KV_cotal_presence_main": ("$KV.cotal_presence_main.>", KV | FLEETING),
    "KV_cotal_channels_main": ("$KV.cotal_channels_main.>", KV),
}


async def test_the_server_accepts_upstreams_creates_on_top_of_ours(space):
    assert set((await space.api("STREAM.NAMES"))["streams"]) == set(UPSTREAM)
    for name, (subject, differences) in UPSTREAM.items():
        config = {"name": name, "subjects": [subject]} | BASE | differences
        assert "error" not in await space.api(f"STREAM.CREATE.{name}", config), name
    [defaults] = await space.stored_raw("KV_cotal_channels_main")
    assert json.loads(defaults["data"]) == {"deliveryClass": "live"}


async def test_creating_a_space_again_keeps_what_its_operator_changed(space):
    config = (await space.api("STREAM.INFO.DM_main"))["config"] | {"max_age": 3600 * SECOND}
    await space.api("STREAM.UPDATE.DM_main", config)
    await space.register("=defaults", replay=False)

    version = await mesh.create_space(space.access)

    assert f"Version:  {version}" in space.broker.log
    assert (await space.api("STREAM.INFO.DM_main"))["config"] == config
    [defaults] = await space.stored_raw("KV_cotal_channels_main")
    assert json.loads(defaults["data"]) == {"replay": False}


async def test_a_member_makes_what_it_needs_on_a_bare_broker(broker):
    access = mesh.Access((broker.url,), "main")
    async with mesh.connect(access, mesh.Member("ada", role="reviewer")) as ada:
        await say(ada, ada, "note")
        await say(ada, mesh.Role("reviewer"), "task")
        assert (await receive(ada.inbox())).message.text == "note"
        assert (await soon(ada.next_anycast())).message.text == "task"

    async with OpenSpace(broker) as space:
        official = {
            "durable_name": "svc_reviewer",
            "name": "svc_reviewer",
            "filter_subject": "cotal.main.svc.reviewer.>",
            "ack_policy": "explicit",
            "ack_wait": 60 * SECOND,
            "deliver_policy": "all",
        }
        defaults = {"max_deliver": -1, "max_ack_pending": 1000, "max_waiting": 512}
        ours = (await consumer_info(space, "svc", ada.member))["config"]
        assert ours.items() >= (official | defaults).items()
        assert "inactive_threshold" not in ours
        inbox = (await consumer_info(space, "dm", ada.member))["config"]
        assert (inbox["ack_wait"], inbox["inactive_threshold"]) == (60 * SECOND, 600 * SECOND)


async def test_a_new_inbox_starts_now_and_then_outlasts_its_member(space):
    bob = mesh.Member("bob", actor="bob", lifecycle_uid="1" * 26, inbox_expiry=None)
    async with mesh.connect(space.access, mesh.Member("ada")) as ada:
        await say(ada, mesh.Direct("local.bob"), "for an earlier bob")
        async with mesh.connect(space.access, bob):
            pass
        await say(ada, mesh.Direct("local.bob"), "while you were out")
    async with mesh.connect(space.access, bob) as back:
        assert (await receive(back.inbox())).message.text == "while you were out"
    assert "inactive_threshold" not in (await consumer_info(space, "dm", bob))["config"]
