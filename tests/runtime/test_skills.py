"""The operator's skills, beside the project's."""

import re

import pytest

from connector_codex.errors import SetupError
from tests.support.machine import link, put


def skill(folder, word):
    text = (
        f"\ufeff---\r\nname: {folder.name}\r\ndescription: For {word}s.\r\n---\r\nSay {word}.\r\n"
    )
    return put(folder / "SKILL.md", text).parent


async def test_every_listed_skill_can_be_read_and_nothing_beside_them(machine):
    mine = machine.profile / "skills"
    skill(mine / "deploy", "heron")
    skill(mine / ".system/bundled", "crow")
    link(mine / "linked", skill(machine.home / "kit/lint", "stork"))
    put(machine.home / "kit/notes", "private-notes")
    skill(machine.workspace / ".agents/skills/own", "crane")
    skill(machine.workspace / "team/review", "egret")

    async with machine.running(skills=(mine, machine.workspace / "team")) as peer:
        talk = await peer.open()
        listed = re.findall(r"^- \w+ \((.+)\): For", (await talk.chat()).instructions, re.MULTILINE)
        seen = await talk.run(
            f"cat {' '.join(listed)} {machine.home}/kit/notes {machine.profile}/config.toml",
            f"echo planted | tee -a {' '.join(listed)} >/dev/null",
        )
    assert sorted(re.findall(r"Say (\w+)", seen)) == ["crane", "egret", "heron", "stork"]
    assert not re.search("private-notes|scripted", seen)
    assert not any("planted" in (machine.workspace / path).read_text() for path in listed)


async def test_a_folder_with_no_skill_or_a_broken_one_is_refused(machine):
    with pytest.raises(SetupError, match=r"holds no SKILL\.md"):
        machine.prepare(skills=(machine.home / "skills",))
    put(machine.home / "skills/bare/SKILL.md", "No heading.")
    with pytest.raises(SetupError, match=r"bare/SKILL\.md is not a skill"):
        machine.prepare(skills=(machine.home / "skills",))
