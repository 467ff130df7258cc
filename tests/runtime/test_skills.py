"""The operator's skills, beside the project's."""

import re

import pytest
from structlog.testing import capture_logs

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


async def test_the_skills_on_offer_are_those_that_codex_would_offer(machine):
    """Each expectation is what Codex itself listed for such a file."""
    skills = machine.workspace / ".agents/skills"
    fronts = {
        "colon": "name: colon\ndescription: Use when: it's a thing # note",
        "unnamed": "description: Has no name.",
        "number": "name: 123\ndescription: yes",
        "hint": "name: hint\ndescription: >\n  Two\n  lines.\nargument-hint: [a] [b]",
        "manual": "description: Only when named.",
        "elsewhere": "description: For another product.",
        "bare": "name: bare",
        ".hidden": "description: Hidden.",
        **{f"many/s{n}": f"description: {'word ' * 200}" for n in range(150)},
    }
    for folder, front in fronts.items():
        put(skills / folder / "SKILL.md", f"---\n{front}\n---\n")
    put(skills / "manual/agents/openai.yaml", "policy:\n  allow_implicit_invocation: false\n")
    put(skills / "elsewhere/agents/openai.yaml", "policy:\n  products: [chatgpt]\n")
    link(skills / "many/loop", "..")
    mine = skill(machine.home / "skills/mine", "heron").parent
    put(mine / "broken/SKILL.md", "No heading.")

    with capture_logs() as logs:
        async with machine.running(skills=(mine,)) as peer:
            told = (await (await peer.open()).chat()).instructions

    listed = dict(re.findall(r"^- (\w+) \(\S+SKILL.md\): (.+)", told, re.MULTILINE))
    many = [listed.pop(f"s{n}") for n in range(150)]
    assert listed == {
        "colon": "Use when: it's a thing",
        "unnamed": "Has no name.",
        "123": "yes",
        "hint": "Two lines.",
        "mine": "For herons.",
    }
    assert 30_000 < sum(map(len, many)) < 40_000
    left_out = [line["skill"].split("/")[-2] for line in logs if line["event"] == "skill.left_out"]
    assert sorted(left_out) == ["bare", "broken", "elsewhere", "manual"]
