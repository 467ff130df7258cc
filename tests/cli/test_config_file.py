import os
from pathlib import Path

import pytest

from connector_codex.cli.config.destination import find_destination
from connector_codex.cli.config.flags import AskFlags, JoinFlags, MeshFlags, WhichPeerFlags
from connector_codex.cli.config.sources import Sources, with_config_file
from connector_codex.cli.find_peer import find_peer, saved_settings, settings_to_start
from connector_codex.settings import WorkspaceMode
from mesh import Access, Token

SERVER = "nats://127.0.0.1:1"


@pytest.fixture
def config(user):
    def write(text):
        path = user.home / ".config/cotal-codex/config.toml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def test_a_key_does_what_its_flag_does(join, config):
    path = config(
        f'\ufeffserver = "{SERVER}"\r\n\r\nname = "Bo"\r\nchannel = "a"\r\nnetwork = true\r\n'
        'allow_host = ["A.test"]\r\nworkspace-mode = "read-only"\r\nturn-timeout = 2\r\n'
        'max-turns = 3\r\nhooks = "hooks.json"\r\nallow-read = ["~/data", "/r"]\r\nenv = []\r\n'
    )
    filed = join()
    config("")
    assert filed == join(
        *("--server", SERVER, "--name", "Bo", "--channel", "a", "--network"),
        *("--allow-host", "a.test", "--workspace-mode", "read-only", "--turn-timeout", "120s"),
        *("--max-turns", 3, "--hooks", path.with_name("hooks.json")),
        *("--allow-read", "~/data", "--allow-read", "/r"),
    )


def test_flags_and_variables_outrank_the_file(join, config):
    config(
        'link = "cotal://sesame@127.0.0.1:1/lab?channel=x"\nname = "Bo"\nmodel = "filed"\n'
        'network = true\ncodex-home = "/filed"\nprotect = "/a"\nallow-read = "/a"\n'
    )
    plain = join()
    assert plain.access == Access((SERVER,), "lab", Token("sesame"))
    assert (plain.member.channels, plain.codex.model) == (("x",), "filed")

    varied = join(COTAL_NAME="Cy", COTAL_MODEL="m", CODEX_HOME="/home", COTAL_SPACE="other")
    assert varied.access == Access((SERVER,), "other", Token("sesame"))
    assert (varied.member.name, varied.codex.model) == ("Cy", "m")
    assert varied.codex.codex_home == Path("/home")

    typed = join("--no-network", "--protect", "/b", "--allow-read", "/b").codex
    assert (typed.network, typed.allow_read) == (False, (Path("/b"),))
    assert typed.trusted == (Path("/a"), Path("/b"))


def test_the_files_token_goes_to_no_other_server(join, config):
    config('link = "cotal://sesame@127.0.0.1:1/lab"')
    other = "nats://127.0.0.1:2"
    assert join("--server", other).access == join(COTAL_SERVERS=other).access
    assert join("--server", other).access == Access((other,), "main")


def test_an_agent_file_is_as_strong_as_whatever_names_it(join, config):
    agent = config('agent-file = "agent.md"\nname = "Bo"\nrole = "review"').with_name("agent.md")
    agent.write_text("---\nname: Cy\n---\n")
    members = [join(), join("--agent-file", agent), join(COTAL_AGENT_FILE=agent)]
    assert [each.member.name for each in members] == ["Bo", "Cy", "Cy"]
    assert {each.member.role for each in members} == {"review"}


def test_a_file_in_the_workspace_counts_only_if_it_is_named_and_is_then_hidden(join, user):
    (user.workspace / "cotal-codex").mkdir()
    for name in ("config.toml", "cotal-codex/config.toml"):
        (user.workspace / name).write_text('workspace-mode = "shared"')
    assert join(XDG_CONFIG_HOME=".").codex.workspace_mode is WorkspaceMode.COPY

    named = join("--config", "config.toml").codex
    assert named.workspace_mode is WorkspaceMode.SHARED
    assert user.workspace / "config.toml" in named.secrets


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('alow-host = "a"', "The nearest key is `allow-host`"),
        ("[mcp_server.a]", "The nearest key is `mcp_servers`"),
        ('[ask]\ntimeot = "1m"', "under [ask] is no key. The nearest key is `timeout`"),
        ('timeout = "1m"', "belongs under a command, such as [ask]"),
        ("ask = 1", "must be a table"),
        ('config = "other.toml"', "is no key"),
        ("max-turns = 1\nmax_turns = 2", "`max-turns` is there twice"),
        ("max-turns = 0", "`max-turns`: "),
        ('max-disk = "big"', "`max-disk`: 'big' is not a size"),
        ('workspace-mode = "cpy"', "for `workspace-mode`. Choose from"),
        ('network = "false"', "must be true or false"),
        ('name = ["a"]', "must be one text or number"),
        ("channel = [true]", "must be a list"),
        ('workspace = ""', "the path is empty"),
        ('workspace = "~nobody-at-all/a"', "unknown user"),
        ('name = ""', "`name`: '' is not a valid name"),
        ('role = "a b"', "`role`: 'a b' is not a valid role"),
        ('channel = ["a,b c"]', "`channel`: 'b c' is not a valid channel"),
        ('link = "sesame"', "`link`: That is not a join link"),
        ('server = "http://a"', "is not a server address"),
        ('space = " "', "`space` is blank"),
        ("\n\nname = Bo", "line 3"),
        ('name = "Bo"'.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_file(refusal, config, text, complaint):
    path = config(text)
    line = refusal()
    assert (str(path) in line, complaint in line) == (True, True), line


def test_a_named_file_must_exist(refusal):
    assert "No such file" in refusal("--config", "missing.toml")


async def test_other_commands_read_it_and_have_tables_of_their_own(user, config):
    path = config('state-dir = "state"\ncreds = "peer.creds"\n[ask]\ntimeout = "soon"')
    assert "`timeout`: 'soon' is not a duration" in (await user.runs("ask", "hi")).err

    config(f'server = "{SERVER}"\ncreds = "peer.creds"')
    assert "peer.creds" in (await user.runs("who")).err
    assert "peer.creds" not in (await user.runs("ask", "hi")).err

    config('state-dir = "state"')
    assert str(path.with_name("state")) in (await user.runs("status")).err


def test_servers_and_skills_reach_the_peer(join, config):
    path = config('skills = "skills"\n[mcp_servers.wiki]\nurl = "http://127.0.0.1:1"')
    codex = join().codex
    assert codex.mcp_servers == {"wiki": {"url": "http://127.0.0.1:1"}}
    assert (codex.config_file, codex.skills) == (path, (path.with_name("skills"),))


def test_a_person_means_the_files_peer(config):
    for text in ('name = "Bo"', 'name = "Al"\n[join]\nname = "Bo"'):
        typed = MeshFlags(server=SERVER, config=config(text))
        assert find_destination(with_config_file("who", typed)).peer == "Bo"


def test_a_person_may_write_a_channel_as_the_chat_does():
    flags = Sources(MeshFlags(server=SERVER), MeshFlags())
    assert find_destination(flags, ["#a,b"]).channels == ("a", "b")


def test_a_key_may_be_a_python_keyword(config):
    typed = AskFlags(config=config('[ask]\nfrom = "main"'))
    assert with_config_file("ask", typed).merged.from_ == "main"


def test_an_operators_command_needs_none_of_the_flags_that_were_typed_for_join(join, config):
    path = config(f'server = "{SERVER}"\nstate-dir = "state"\napprovals = "ask"')
    settings = saved_settings(with_config_file("prune", WhichPeerFlags()))
    assert settings.state_dir == path.with_name("state")


def test_an_operators_command_follows_the_table_that_started_the_peer(join, config):
    def meant():
        found = find_peer(with_config_file("status", WhichPeerFlags()))
        assert settings_to_start(with_config_file("login", JoinFlags())).codex.state_dir == found
        return found.name

    def has_run(name, *files, at):
        for file in (path.with_name(name) / each for each in ("journal.sqlite", *files)):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
            os.utime(file, (at, at))

    up = '[up]\nstate-dir = "of-up"\nname = "Al"\nallow-from = "ada"\n'
    path = config(up)
    assert meant() == "of-up"
    config(f'{up}[join]\nserver = "{SERVER}"\nstate_dir = "of-join"\n')
    assert meant() == "of-join"
    has_run("of-up", "mesh/record.json", at=1)
    assert meant() == "of-up"
    has_run("of-join", at=2)
    assert meant() == "of-join"
    config(f"{up}[join]\nmax-turns = 0\n")
    assert meant() == "of-up"

    config(f'{up}[status]\nstate-dir = "own"')
    assert find_peer(with_config_file("status", WhichPeerFlags())).name == "own"
    config(f'[join]\nserver = "{SERVER}"\nname = "Bo"')
    to_start = settings_to_start(with_config_file("login", JoinFlags()))
    assert to_start.codex.state_dir == join().codex.state_dir
