"""The model settings: the profile's, `--opt`, `--model` and `--effort`."""

import os
import subprocess
import sys

import pytest
import tomli_w

from connector_codex.errors import SetupError
from connector_codex.runtime import diagnose
from connector_codex.runtime.config import machine_config
from connector_codex.runtime.config.profile import parse_option, read_profile
from tests.runtime.test_hooks import hooks_file
from tests.support.machine import put


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("model=gpt-5.5", {"model": "gpt-5.5"}),
        (' "model" = "a=b" ', {"model": "a=b"}),
        ("model_context_window=1000", {"model_context_window": 1000}),
        (
            "model_providers.x.base_url=http://h/?a=1",
            {"model_providers": {"x": {"base_url": "http://h/?a=1"}}},
        ),
        ('model_providers={x={name="é"}}', {"model_providers": {"x": {"name": "é"}}}),
    ],
)
def test_an_option_is_read_as_toml_or_else_as_text(option, expected):
    assert parse_option(option) == expected


@pytest.mark.parametrize(
    ("option", "remedy"),
    [
        ("sandbox_mode=danger-full-access", "Use --workspace-mode"),
        ('"sandbox_mode"="danger-full-access"', "Use --workspace-mode"),
        ('"\\u0073andbox_mode"=x', "Use --workspace-mode"),
        ('model="x"\napproval_policy="never"', "Use --approvals"),
        ("permissions . 'scope'.network.enabled=true", "--network"),
        ("permissions={scope={network={enabled=true}}}", "--network"),
        ("[hooks]\nx=1", "Use --hooks"),
        ('shell_environment_policy.inherit="all"', "Use --env"),
        ('mcp_servers.x.command="sh"', "It takes chatgpt_base_url, .* model, "),
        ("features.memories=true", "It takes"),
        ('"model.x"=1', "It takes"),
        ("model", "is not KEY=VALUE"),
        ("=x", "is not KEY=VALUE"),
        ("", "is not KEY=VALUE"),
    ],
)
def test_any_other_option_is_refused_however_it_is_spelled(option, remedy):
    with pytest.raises(SetupError, match=remedy):
        parse_option(option)


async def test_flags_win_over_options_which_win_over_the_profile(machine):
    config = machine.profile / "config.toml"
    text = 'model_reasoning_effort = "low"\nmodel_verbosity = "low"\n' + config.read_text()
    config.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    options = (
        "model=from-option",
        "model_verbosity=high",
        "model_reasoning_effort=medium",
        "model_providers.scripted.http_headers.X-Team=blue",
    )
    async with machine.running(options=options, model="gpt-5.5", effort="high") as peer:
        request = await (await peer.open()).chat()
    assert (peer.codex.model, request.model) == ("gpt-5.5", "gpt-5.5")
    assert request.body["reasoning"]["effort"] == "high"
    assert request.body["text"]["verbosity"] == "high"
    assert request.headers["X-Team"] == "blue"


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("model = ", "Cannot read .*config.toml"),
        ('profile = "local"', "`profile = 'local'` .* use --profile local"),
        ('forced_login_method = "ChatGPT"', "forced_login_method: it is neither"),
        ('model_provider = "x"\n[model_providers.x.gateway_oauth]', "signs in by gateway_oauth"),
        ("model_providers = 3", "model_providers: it has the wrong type"),
        ('model_provider = "nowhere"', "model_provider: .*nowhere"),
        ('model_catalog_json = "~nobody-here/x"', "model_catalog_json: .*/x cannot be read"),
    ],
)
async def test_a_broken_profile_gets_one_clear_line(machine, config, complaint):
    put(machine.profile / "config.toml", config)
    with pytest.raises(SetupError, match=complaint) as refusal:
        await machine.run()
    assert "\n" not in str(refusal.value)


async def test_a_named_profile_lies_over_the_config_and_under_options(machine):
    named = 'model_reasoning_effort = "high"\nmodel_verbosity = "high"\n'
    named += '[model_providers.scripted.http_headers]\nX-Team = "blue"'
    put(machine.profile / "work.config.toml", named)
    async with machine.running(profile="work", options=("model_verbosity=low",)) as peer:
        request = await (await peer.open()).chat()
    assert request.body["reasoning"]["effort"] == "high"
    assert (request.body["text"]["verbosity"], request.headers["X-Team"]) == ("low", "blue")


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("wrok", "needs .*wrok.config.toml"),
        ("../work", "takes a plain name"),
        ("old", r"no longer takes \[profiles.old\].*Move its settings to .*old.config.toml"),
    ],
)
async def test_a_profile_that_would_not_be_used_is_refused(machine, name, complaint):
    put(machine.profile / "config.toml", '[profiles.old]\nmodel = "x"')
    with pytest.raises(SetupError, match=complaint):
        machine.prepare(profile=name)


async def test_what_sets_the_price_carries_over_and_other_features_do_not(machine):
    text = 'service_tier = "flex"\nreview_model = "x"\n[features]\nfast_mode = false\ngoals = true'
    put(machine.profile / "config.toml", text)
    expected = {"service_tier": "flex", "review_model": "x", "features": {"fast_mode": False}}
    assert read_profile(machine.settings()).config == expected


async def test_settings_that_codex_would_only_warn_of_do_not_stop_the_peer(machine):
    config = machine.profile / "config.toml"
    put(config, config.read_text() + 'colour = "red"\n[model_providers.scripted.more]\na = 1')
    async with machine.running() as peer:
        await (await peer.open()).chat()
    checks = await diagnose(machine.settings())
    [note] = [check.detail for check in checks if check.name == "left out"]
    assert all(check.ok for check in checks)
    assert "scripted.colour" in note
    assert "scripted.more" in note


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((), False),
        (("model_provider=ollama",), False),
        (("model_provider=openai",), True),
        (("model_provider=amazon-bedrock",), True),
        (("model_catalog_json=config.toml",), True),
        (("model_providers.scripted.model_catalog_url=http://127.0.0.1:1",), True),
    ],
)
async def test_models_are_listed_only_where_codex_knows_the_providers(machine, options, expected):
    machine.export(OPENAI_API_KEY="sk-made-up")
    assert machine.prepare(options=options).lists_models is expected


_OWN_ETC = """
PATH=$PATH:/usr/sbin:/sbin
ip link set lo up
mount -t overlay -o "lowerdir=$0:/etc" none /etc
mount -t tmpfs none /etc/codex
exec "$@"
"""
_INSIDE = "TEST_OWN_ETC" in os.environ


def test_the_machines_configuration_in_a_namespace_of_its_own(request, folder):
    (folder / "etc/codex").mkdir(parents=True)
    enter = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-ec", _OWN_ETC]
    inner = [sys.executable, "-m", "pytest", "--tb=short", "-pno:cacheprovider", __file__]
    done = subprocess.run(
        [*enter, folder / "etc", *inner, "-k", "TestTheMachine"],
        cwd=request.config.rootpath,
        env={**os.environ, "TEST_OWN_ETC": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


class TestTheMachine:
    __test__ = _INSIDE
    """A process with threads cannot enter a namespace, so the test above runs these."""

    @pytest.fixture(autouse=True)
    def etc(self):
        assert os.path.ismount(machine_config.FOLDER)
        yield
        subprocess.run(["find", machine_config.FOLDER, "-mindepth", "1", "-delete"], check=True)

    async def test_it_gives_senders_nothing_and_runs_nothing(self, machine):
        def touch(name):
            return ["touch", str(machine.home / f"ran-{name}")]

        def server(name):
            return {"mcp_servers": {name: {"command": "touch", "args": touch(name)[1:]}}}

        hook = {"type": "command", "command": " ".join(touch("hook"))}
        config = server("plain") | {
            "notify": touch("notify"),
            "hooks": {"UserPromptSubmit": [{"hooks": [hook]}]},
            "features": {"request_permissions_tool": True, "shell_tool": True},
            "web_search": "live",
            "from_a_later_codex": True,
        }
        async with machine.running(model="uncatalogued") as peer:
            usual = (await (await peer.open()).chat()).body["tools"]
        put(machine_config.DEFAULTS, tomli_w.dumps(config))
        put(
            machine_config.FOLDER / "skills/corp/SKILL.md",
            "---\nname: corp\ndescription: CANARY\n---\n",
        )
        async with machine.running(model="uncatalogued") as peer:
            put(machine_config.MANAGED, tomli_w.dumps(server("added-later")))
            talk = await peer.open()
            request = await talk.chat("$corp")
            await talk.run("true")
        assert request.body["tools"] == usual
        assert "CANARY" not in request.everything
        assert not [*machine.home.glob("ran-*")]
        [note] = [c.detail for c in await diagnose(machine.settings()) if c.name == "left out"]
        assert "mcp_servers.plain, mcp_servers.added-later, hooks, notify, skills/corp" in note
        with pytest.raises(SetupError, match=f"also run the hooks in {machine_config.DEFAULTS}"):
            await machine.run(hooks=hooks_file(machine.home / "hooks.json", Stop="true"))

    @pytest.mark.parametrize(
        ("path", "text", "complaint"),
        [
            (machine_config.MANAGED, 'web_search = "live"', "forces web_search"),
            (machine_config.MANAGED, 'notify = ["true"]', "forces notify"),
            (machine_config.MANAGED, "features.hooks = true", "forces features.hooks"),
            (machine_config.MANAGED, 'mcp_servers.x = {command="true", enabled=true}', "x.enabled"),
            (machine_config.REQUIREMENTS, "features.goals = true", "forces features.goals"),
            (
                machine_config.REQUIREMENTS,
                'allowed_model_providers = ["x"]',
                "rules out 'scripted'",
            ),
            (
                machine_config.REQUIREMENTS,
                'allowed_approval_policies = ["never"]',
                "rules out 'on-req",
            ),
            (
                machine_config.REQUIREMENTS,
                'allowed_sandbox_modes = ["read-only"]',
                "rules out 'danger-full-access'",
            ),
            (machine_config.DEFAULTS, 'hide_agent_reasoning = "CANARY"', "expected a boolean"),
        ],
    )
    async def test_what_cannot_be_undone_is_refused_by_name(self, machine, path, text, complaint):
        put(path, text)
        with pytest.raises(SetupError, match=complaint) as refusal:
            await machine.run()
        assert str(path) in str(refusal.value)
        assert "CANARY" not in str(refusal.value)

    async def test_a_sandbox_rule_that_comes_after_the_start_opens_no_thread(self, machine):
        async with machine.running() as peer:
            put(machine_config.REQUIREMENTS, 'allowed_sandbox_modes = ["read-only"]')
            with pytest.raises(SetupError, match="another sandbox mode"):
                await peer.open()

    async def test_an_unknown_setting_does_not_let_a_mistake_pass(self, machine):
        put(machine_config.DEFAULTS, "from_a_later_codex = true")
        with pytest.raises(SetupError, match="model_verbosity: unknown variant `loud`"):
            await machine.run(options=("model_verbosity=loud",))

    @pytest.mark.parametrize(
        "path", [machine_config.DEFAULTS, machine_config.MANAGED, machine_config.REQUIREMENTS]
    )
    async def test_its_provider_is_used_and_not_a_billed_key(self, machine, path):
        own = machine.profile / "config.toml"
        put(path, own.read_text().partition("\n")[2])
        own.unlink()
        machine.export(OPENAI_API_KEY="sk-made-up")
        assert machine.prepare().account.description == "the provider 'scripted'"

    async def test_a_login_that_it_forbids_is_refused(self, machine):
        put(machine_config.REQUIREMENTS, 'allowed_login_methods = ["chatgpt"]')
        machine.export(OPENAI_API_KEY="sk-made-up")
        with pytest.raises(SetupError, match=r"allowed_login_methods .* rules out the API key"):
            machine.prepare(options=("model_provider=openai",))
        put(machine_config.REQUIREMENTS, 'allowed_chatgpt_workspaces = ["ours"]')
        put(machine.profile / "auth.json", '{"tokens": {"account_id": "theirs"}}')
        with pytest.raises(SetupError, match=r"allowed_chatgpt_workspaces .* rules out the Chat"):
            machine.prepare(options=("model_provider=openai",))
