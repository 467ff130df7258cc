"""Whose account Codex runs on. Every credential here is made up, and goes only to loopback."""

import base64
import json
import socket

import anyio
import psutil
import pytest
import tomli_w

from connector_codex.errors import SetupError
from connector_codex.runtime import LoggedOut, login_command
from tests.support.machine import link, program, put

KEY = "sk-made-up-key"


def token(**claims):
    parts = ({"alg": "none"}, claims, "signature")
    return ".".join(
        base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts
    )


ACCESS_TOKEN = token(exp=4_000_000_000)
CHATGPT = json.dumps(
    {
        "auth_mode": "chatgpt",
        "OPENAI_API_KEY": None,
        "last_refresh": "2090-01-01T00:00:00Z",
        "tokens": {
            "id_token": token(email="operator@example.invalid"),
            "access_token": ACCESS_TOKEN,
            "refresh_token": "made-up",
            "account_id": "account",
        },
    }
)


@pytest.fixture
def configure(machine):
    """Point a provider that wants OpenAI's login at the scripted model, and all else at nothing."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        machine.export(HTTPS_PROXY=nowhere, NO_PROXY="127.0.0.1")

        def write(provider=(("requires_openai_auth", True),), **settings):
            scripted = {"name": "scripted", "base_url": machine.model.url, **dict(provider)}
            config = {
                "model": machine.model.name,
                "model_provider": "scripted",
                "model_providers": {"scripted": scripted},
                "chatgpt_base_url": nowhere,
                **settings,
            }
            put(machine.profile / "config.toml", tomli_w.dumps(config))

        write()
        yield write


async def bearer(machine):
    async with machine.running() as peer:
        request = await (await peer.open()).chat()
    return request.headers["Authorization"].removeprefix("Bearer "), peer.codex.account.description


@pytest.mark.usefixtures("configure")
async def test_a_key_in_the_environment_is_used_and_reaches_no_file_or_process_listing(machine):
    machine.export(OPENAI_API_KEY=KEY)
    async with machine.running() as peer:
        request = await (await peer.open()).chat()
        process = psutil.Process(peer.server.pid)
        assert KEY not in str([process.cmdline(), process.environ()])
    assert request.headers["Authorization"] == f"Bearer {KEY}"
    assert peer.codex.account.description == "the API key in OPENAI_API_KEY, billed per token"
    assert KEY not in repr(peer.codex.account)
    assert not machine.state_files_holding(KEY)


@pytest.mark.usefixtures("configure")
async def test_a_chatgpt_login_outranks_a_key_and_is_linked_never_copied(machine):
    login = put(machine.profile / "auth.json", CHATGPT)
    machine.export(OPENAI_API_KEY=KEY, CODEX_API_KEY=KEY)
    assert await bearer(machine) == (ACCESS_TOKEN, f"the ChatGPT login in {machine.profile}")
    assert login.read_text() == CHATGPT
    assert not machine.state_files_holding(ACCESS_TOKEN)


@pytest.mark.usefixtures("configure")
async def test_a_login_kept_behind_a_link_is_hidden_at_both_ends(machine):
    target = put(machine.workspace / "synced/auth.json", json.dumps({"OPENAI_API_KEY": KEY}))
    (machine.profile / "auth.json").symlink_to(target)
    assert KEY not in await machine.run(f"cat {target}")
    assert machine.model.requests[-1].headers["Authorization"] == f"Bearer {KEY}"


@pytest.mark.usefixtures("configure")
async def test_moving_from_a_login_to_a_key_leaves_that_login_alone(machine):
    login = put(machine.profile / "auth.json", CHATGPT)
    machine.prepare()
    other = machine.home / "other-profile"
    put(other / "config.toml", (machine.profile / "config.toml").read_text())
    machine.export(OPENAI_API_KEY=KEY)
    async with machine.running(codex_home=other) as peer:
        assert (await (await peer.open()).chat()).headers["Authorization"] == f"Bearer {KEY}"
    assert login.read_text() == CHATGPT


@pytest.mark.usefixtures("configure")
async def test_openais_own_provider_runs_on_the_profiles_key(machine):
    config = {"openai_base_url": machine.model.url, "model": machine.model.name}
    put(machine.profile / "config.toml", tomli_w.dumps(config))
    put(machine.profile / "auth.json", json.dumps({"auth_mode": "apikey", "OPENAI_API_KEY": KEY}))
    assert await bearer(machine) == (KEY, f"the API key in {machine.profile}, billed per token")


async def test_a_keyring_login_is_not_passed_over_for_a_billed_key(machine, configure):
    configure(cli_auth_credentials_store="keyring")
    machine.export(OPENAI_API_KEY=KEY)
    with pytest.raises(SetupError, match=r"keyring.*Run `cotal-codex login`") as refusal:
        machine.prepare()
    assert not isinstance(refusal.value, LoggedOut)


@pytest.mark.usefixtures("configure")
async def test_login_logs_the_peer_in_and_leaves_the_operators_login_alone(machine):
    login = put(machine.profile / "auth.json", CHATGPT)
    machine.prepare()
    argv, env = login_command(machine.settings())
    await anyio.run_process([*argv, "--with-api-key"], env=env, input=KEY.encode())
    sent, description = await bearer(machine)
    assert sent == KEY
    assert "billed" in description
    assert login.read_text() == CHATGPT


async def test_with_no_login_key_or_provider_codex_is_logged_out(machine):
    with pytest.raises(LoggedOut, match="Run `codex login`"):
        machine.prepare(codex_home=machine.home / "never-used")


@pytest.mark.usefixtures("configure")
async def test_a_damaged_login_is_reported_without_its_contents(machine):
    put(machine.profile / "auth.json", CHATGPT[:-9])
    with pytest.raises(
        SetupError, match=r"^Cannot read the login in \S+ Run `cotal-codex login`.$"
    ):
        machine.prepare()


async def test_a_providers_key_reaches_the_provider_and_no_command(machine, configure):
    configure({"env_key": "ACME_KEY", "env_http_headers": {"X-Team": "ACME_TEAM"}})
    with pytest.raises(SetupError, match="ACME_KEY, which is not set"):
        machine.prepare()
    machine.export(ACME_KEY=KEY, ACME_TEAM="blue")
    assert KEY not in await machine.run("env; cat /proc/*/environ")
    headers = machine.model.requests[-1].headers
    assert (headers["Authorization"], headers["X-Team"]) == (f"Bearer {KEY}", "blue")


async def test_a_providers_token_command_runs_as_the_operator_and_stays_intact(machine, configure):
    put(machine.home / "token", KEY)
    command = program(machine.workspace / "get-token", "cat ~/token")
    configure({"auth": {"command": str(command)}})
    await machine.run("echo changed > get-token")
    assert machine.model.requests[-1].headers["Authorization"] == f"Bearer {KEY}"
    assert "changed" not in command.read_text()


@pytest.mark.parametrize(
    ("settings", "login", "complaint"),
    [
        ({"forced_login_method": "chatgpt"}, "{}", '"chatgpt" rules out the API key in OPENAI_'),
        ({"forced_chatgpt_workspace_id": ["a", "b"]}, CHATGPT, "_id rules out the ChatGPT login"),
    ],
)
async def test_an_account_that_the_profile_rules_out_is_not_billed(
    machine, configure, settings, login, complaint
):
    configure(**settings)
    put(machine.profile / "auth.json", login)
    machine.export(OPENAI_API_KEY=KEY)
    with pytest.raises(SetupError, match=complaint) as refusal:
        machine.prepare()
    assert not isinstance(refusal.value, LoggedOut)


async def test_the_account_that_the_profile_demands_is_the_one_used(machine, configure):
    put(machine.profile / "auth.json", CHATGPT)
    put(machine.profile / ".env", f"OPENAI_API_KEY={KEY}")
    configure(forced_login_method="chatgpt", forced_chatgpt_workspace_id="account")
    assert "ChatGPT" in machine.prepare().account.description
    configure(forced_login_method="api")
    description = f"the API key in OPENAI_API_KEY of {machine.profile}/.env, billed per token"
    assert await bearer(machine) == (KEY, description)


async def test_login_keeps_to_the_method_that_the_profile_demands(machine, configure):
    configure(forced_login_method="chatgpt")
    argv, env = login_command(machine.settings())
    argv.append("--with-api-key")
    assert (await anyio.run_process(argv, env=env, input=KEY.encode(), check=False)).returncode


@pytest.mark.usefixtures("configure")
async def test_a_login_that_the_peer_cannot_use_is_not_passed_over_for_a_key(machine):
    machine.export(CODEX_ACCESS_TOKEN="made-up", OPENAI_API_KEY=KEY)
    with pytest.raises(SetupError, match="would log in with CODEX_ACCESS_TOKEN"):
        machine.prepare()


async def test_the_profiles_env_file_reaches_the_provider_and_no_command(machine, configure):
    headers = {"X-Team": "TEAM", "X-Literal": "LITERAL", "X-Codex": "CODEX_OWN"}
    configure({"env_key": "ACME_KEY", "env_http_headers": headers, "requires_openai_auth": True})
    lines = [
        f'export ACME_KEY="{KEY}" # Mine.',
        "not an assignment",
        "COLOUR=blue",
        "TEAM=${COLOUR}-$COLOUR",
        "LITERAL='a${COLOUR}'",
        "CODEX_OWN=ignored",
        "DEPLOY_TOKEN=unrelated",
    ]
    target = put(machine.workspace / "synced/variables", "\ufeff" + "\r\n".join(lines))
    link(machine.profile / ".env", target)
    machine.export(ACME_KEY="outranked")
    async with machine.running() as peer:
        seen = await (await peer.open()).run(f"env; cat /proc/*/environ {target}")
        assert "DEPLOY_TOKEN" not in psutil.Process(peer.server.pid).environ()
    assert KEY not in seen
    assert not machine.state_files_holding(KEY)
    sent = machine.model.requests[-1].headers
    assert [sent.get(name) for name in headers] == ["blue-blue", "a${COLOUR}", None]
    assert sent["Authorization"] == f"Bearer {KEY}"


async def test_a_token_command_has_its_folder_and_the_env_file(machine, configure):
    put(machine.profile / ".env", f"VAULT={KEY}")
    program(machine.profile / "tools/get-token", "echo $VAULT")
    configure({"auth": {"command": "./get-token", "cwd": "tools"}})
    assert (await bearer(machine))[0] == KEY


@pytest.mark.parametrize("source", ["variable", "file"])
async def test_bedrock_finds_the_operators_aws_credentials(machine, configure, source):
    provider = {"base_url": machine.model.url, "aws": {"region": "us-east-1"}}
    configure(model_provider="amazon-bedrock", model_providers={"amazon-bedrock": provider})
    machine.export(AWS_EC2_METADATA_DISABLED="true")
    if source == "variable":
        machine.export(AWS_BEARER_TOKEN_BEDROCK=KEY)
    else:
        keys = f"[default]\naws_access_key_id={KEY}\naws_secret_access_key=made-up"
        put(machine.home / ".aws/credentials", keys)
    # Without the switch above, a Codex that found nothing would ask the cloud's metadata address.
    assert "AWS_EC2_METADATA_DISABLED" in machine.prepare()._home.environment()
    assert KEY in (await bearer(machine))[0]
    with pytest.raises(SetupError, match="holds the peer's own secrets"):
        machine.prepare(allow_read=(machine.home / ".aws",))


async def test_every_secret_is_known_also_after_a_new_login(machine, configure):
    provider = {
        "base_url": "http://user:in%2Furl@127.0.0.1:1/v1?sig=in-address",
        "experimental_bearer_token": "in-bearer",
        "http_headers": {"X-Key": "Bearer in-header", "X-Version": "1"},
        "env_http_headers": {"X-Team": "TEAM"},
        "query_params": {"code": "in-query"},
    }
    configure(provider)
    machine.export(TEAM="in-variable", HTTP_PROXY="me:in-proxy@127.0.0.1:1", OPENAI_API_KEY=KEY)
    put(machine.profile / ".env", "DEPLOY_TOKEN=in-file\nDB=db://u:in-database@h\nMODE=debug")
    put(machine.profile / "auth.json", CHATGPT)
    codex = machine.prepare()
    put(machine.profile / "auth.json", json.dumps({"OPENAI_API_KEY": "in-new-login"}))
    places = "address bearer header query variable proxy file database new-login"
    assert {KEY, ACCESS_TOKEN, "in/url", *(f"in-{x}" for x in places.split())} <= codex.secrets
    assert not {"1", "debug", "chatgpt", "TEAM"} & codex.secrets
