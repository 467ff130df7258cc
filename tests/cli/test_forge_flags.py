"""The flags of the forge, and where its token may not go."""

import pytest

from connector_codex.errors import SetupError
from connector_codex.host.peer import forge_for
from connector_codex.settings import ForgeKind, ForgeSettings

TOKEN = "the-forges-own-token"


def test_the_token_comes_from_its_variable_and_is_never_shown(join):
    flags = ["--forge=gitea", "--forge-url=https://git.example.invalid", "--forge-poll=2m"]
    settings = join(*flags, COTAL_FORGE_TOKEN=f"{TOKEN}\n")

    assert settings.forge == ForgeSettings(
        kind=ForgeKind.GITEA, token=TOKEN, url="https://git.example.invalid", poll=120
    )
    assert TOKEN not in repr(settings)
    with pytest.raises(SetupError, match="Add --remote"):
        forge_for(settings)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--env=COTAL_FORGE_TOKEN", "would give every sender"),
        ("--env=GH_TOKEN", "would give every sender"),
        ("--forge-url=https://me:pw@git.example.invalid", "no user"),
        ("--forge-poll=5", "need a forge"),
    ],
)
def test_a_flag_that_would_leak_the_token_or_do_nothing_is_refused(refusal, flag, cause):
    assert cause in refusal(flag, COTAL_FORGE_TOKEN=TOKEN, GH_TOKEN=TOKEN)
