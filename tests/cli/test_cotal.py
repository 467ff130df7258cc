"""Our `cotal`, which must not hide the official one."""

import sys

import pytest

OURS = f"#!{sys.executable}\nfrom connector_codex.cli import cotal\ncotal()\n"
OFFICIAL = '#!/bin/sh\nprintf "official <%s>" "$@"\nexit 7\n'


@pytest.fixture
def install(user):
    def install(place, script):
        path = user.home / place / "cotal"
        path.parent.mkdir(exist_ok=True)
        path.write_text(script)
        path.chmod(0o755)
        return path

    return install


def search(*programs):
    return {"PATH": ":".join(str(program.parent) for program in programs)}


async def test_other_commands_go_to_the_next_cotal_with_their_arguments(user, install):
    ours, official = install("ours", OURS), install("official", OFFICIAL)
    result = await user.runs("send", "a b", program=[ours], env=search(ours, official))
    assert (result.code, result.out) == (7, "official <send>official <a b>")


async def test_a_second_copy_and_a_shim_that_leads_back_are_passed_over(user, install):
    ours, official = install("ours", OURS), install("official", OFFICIAL)
    shim = install("shims", f'#!/bin/sh\nexec {ours} "$@"\n')
    path = search(shim, ours, install("copy", OURS), official)
    assert (await user.runs("up", program=[shim], env=path)).out == "official <up>"


async def test_the_official_cli_can_call_cotal_again(user, install):
    ours = install("ours", OURS)
    official = install("official", '#!/bin/sh\n[ $1 = inner ] || cotal inner\necho "$1"\n')
    result = await user.runs("outer", program=[ours], env=search(ours, official))
    assert result.out == "inner\nouter\n"


async def test_a_cotal_in_the_workspace_is_never_run(user, install):
    ours = install("ours", OURS)
    install("project", OFFICIAL)
    result = await user.runs("up", program=[ours], env={"PATH": f"{ours.parent}:.:"})
    assert result.code == 1
    assert "offers only `cotal connector codex-app-server`" in result.err


async def test_the_connector_command_is_ours(user, install):
    ours, official = install("ours", OURS), install("official", OFFICIAL)
    args = ("connector", "codex-app-server", "--max-turns", "0")
    result = await user.runs(*args, program=[ours], env=search(ours, official))
    assert result.err.startswith("[cotal-codex] Invalid value for --max-turns")
