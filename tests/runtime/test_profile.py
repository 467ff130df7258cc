"""The model settings: the profile's, `--opt`, `--model` and `--effort`."""

import pytest

from connector_codex.errors import SetupError
from connector_codex.runtime.config.profile import parse_option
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
        ('mcp_servers.x.command="sh"', "It takes chatgpt_base_url, model, "),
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
