import json
import sys
from importlib import metadata
from pathlib import Path

import pytest

from connector_codex.runtime.config.profile import parse_option
from tests.support.launcher import Launcher
from tests.support.machine import put


@pytest.fixture
async def launcher(user):
    return await Launcher(user).add_extension()


async def test_the_package_keeps_the_rules_of_ext_add(launcher):
    manifest = json.loads((launcher.package / "package.json").read_text())
    assert (manifest["type"], manifest["version"]) == ("module", metadata.version("cotal-codex"))
    assert "@cotal-ai/core" in manifest["peerDependencies"]
    assert "dependencies" not in manifest


async def test_the_factory_form_needs_no_core_and_declares_what_it_registers(user):
    launcher = await Launcher(user).add_extension(factory=True)
    assert "@cotal-ai" not in (launcher.package / "package.json").read_text()
    assert (await launcher.build_launch({}))["command"] == sys.executable


async def test_a_launch_is_validated_with_every_check_and_no_file(launcher):
    checked = {"validateOnly": True, "servers": "nats://127.0.0.1:1"}
    assert await launcher.build_launch(checked) == {"command": "", "args": []}
    for fault in ({"resume": "abc"}, {"launchOptions": {"a": 1}}, {"envAllow": ["COTAL_CREDS"]}):
        assert (await launcher.try_launch(checked | fault)).code == 2
    assert list(launcher.temp.iterdir()) == []


async def test_a_launch_passes_lists_unwidened_and_the_connection_in_a_private_file(launcher, user):
    connection = {"servers": "nats://127.0.0.1:1", "creds": "/keys/a.creds"}
    launch = await launcher.build_launch(
        {
            **connection,
            "displayName": "Rita R",
            "subscribe": ["a", "b"],
            "allowPublish": [],
            "backfillFloor": 0,
            "variant": "high",
            "configPath": "rita.md",
            "launchOptions": {"model_context_window": 1000},
            "events": False,
            "mcpServers": {},
        }
    )
    env = launch["env"]
    material = Path(env.pop("COTAL_LAUNCH_MATERIAL"))

    assert {name: value for name, value in env.items() if name.startswith("COTAL_")} == {
        "COTAL_SPACE": "main",
        "COTAL_NAME": "codex",
        "COTAL_EVENTS": "0",
        "COTAL_DISPLAY_NAME": "Rita R",
        "COTAL_SUBSCRIBE": "a,b",
        "COTAL_ALLOW_PUBLISH": "",
        "COTAL_BACKFILL_FLOOR": "0",
        "COTAL_VARIANT": "high",
        "COTAL_AGENT_FILE": str(user.workspace / "rita.md"),
    }
    assert (json.loads(material.read_text()), launch["artifacts"]) == (
        connection,
        [str(material.parent)],
    )
    assert [path.stat().st_mode & 0o777 for path in (material, material.parent)] == [0o600, 0o700]
    assert (launch["command"], launch["args"][-1]) == (
        sys.executable,
        "--opt=model_context_window=1000",
    )


async def test_a_launch_option_sets_no_key_but_its_own(launcher):
    value = '"Be brief."\nopenai_base_url = "http://127.0.0.1:1"'
    launch = await launcher.build_launch({"launchOptions": {"compact_prompt": value}})
    assert parse_option(launch["args"][-1].removeprefix("--opt=")) == {"compact_prompt": value}


async def test_a_spawn_chooses_among_the_operators_config_files_and_no_others(launcher, user):
    wide = put(user.home / ".config/cotal-codex/wide.toml", "network = true")
    own = put(user.workspace / "own.toml", "network = true").with_suffix("")
    launch = await launcher.build_launch({"launchOptions": {"config": "wide"}})
    assert launch["args"][-1] == f"--config={wide}"

    for name in ("own", str(own), "../../project/own", ""):
        options = {"validateOnly": True, "launchOptions": {"config": name}}
        assert "has no config" in (await launcher.try_launch(options)).err


async def test_the_peer_inherits_only_what_is_listed(launcher):
    held = {"AWS_SECRET": "s", "COTAL_TOKEN": "t", "OPENAI_API_KEY": "k", "HTTPS_PROXY": "p"}
    launch = await launcher.build_launch({"envAllow": ["HTTPS_PROXY"]}, env=held)
    assert held.keys() & launch["env"].keys() == {"OPENAI_API_KEY", "HTTPS_PROXY"}


async def test_what_we_cannot_honour_is_refused_and_leaves_no_file(launcher):
    refused = [
        ({"prompt": " \n"}, "blank --prompt"),
        ({"prompt": ""}, "blank --prompt"),
        ({"resume": "abc"}, "--resume"),
        ({"continueSession": "abc"}, "continue"),
        ({"reopenSession": "abc"}, "reopen"),
        ({"reasoningEvents": True}, "reasoning"),
        ({"mcpServers": {"db": {}}}, "MCP"),
        ({"creds": "/a", "userAuth": {"owner": "o"}}, "not both"),
        ({"launchOptions": {"a.b": "c"}}, '"a.b"'),
        ({"launchOptions": {"constructor": "c"}}, '"constructor"'),
        ({"launchOptions": {"openai_base_url": "http://127.0.0.1:1"}}, '"openai_base_url"'),
        ({"launchOptions": {"model_providers": "{}"}}, '"model_providers"'),
        ({"launchOptions": {"model": ["a"]}}, "single value"),
        ({"envAllow": ["COTAL_CREDS"]}, "COTAL_CREDS"),
    ]
    for options, cause in refused:
        result = await launcher.try_launch({"servers": "nats://127.0.0.1:1", **options})
        assert cause in result.err, options
    assert list(launcher.temp.iterdir()) == []


async def test_an_install_that_is_gone_is_named(launcher, user):
    (launcher.package / "install.json").write_text(json.dumps({"python": str(user.home / "gone")}))
    assert "add the extension again" in (await launcher.try_launch({})).err


async def test_the_connector_command_runs_join_but_no_module_of_the_workspace(launcher, user):
    (user.workspace / "connector_codex.py").write_text("raise SystemExit('planted')")
    args = ("connector", "codex-app-server", "--max-turns", "0")
    result = await user.runs(*args, program=launcher.program, env={"PATH": "/nowhere"})
    assert result.code == 1
    assert result.err.startswith("[cotal-codex] Invalid value for --max-turns")
