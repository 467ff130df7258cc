"""What the model is told of a project: its AGENTS.md files and skills, and never a sender's."""

import pytest

from tests.support.machine import link, put, repository


def skill(name, description="Ships it."):
    return f"---\nname: {name}\ndescription: {description}\n---\nThe body."


async def told(machine, **changes):
    async with machine.running(**changes) as peer:
        return (await (await peer.open(instructions="You are Codex.")).chat()).instructions


async def test_instructions_come_from_the_repositorys_root_down_to_the_workspace(machine):
    files = {
        "AGENTS.md": "FIRST",
        "apps/AGENTS.md": "CANARY",
        "apps/AGENTS.override.md": "SECOND",
        "apps/web/TEAM.md": "THIRD",
        "apps/web/deeper/AGENTS.md": "CANARY",
        "apps/other/AGENTS.md": "CANARY",
        "TEAM.md": "CANARY",
    }
    top = repository(machine.workspace, files)
    put(machine.home / "AGENTS.md", "CANARY")
    options = ('project_doc_fallback_filenames=["../../TEAM.md", "TEAM.md"]',)
    text = await told(machine, workspace=top / "apps/web", options=options)
    assert text.index("You are Codex.") < text.index("FIRST")
    assert text.index("FIRST") < text.index("SECOND") < text.index("THIRD")
    assert "CANARY" not in machine.model.requests[-1].everything
    assert machine.model.requests[-1].everything.count("THIRD") == 1


@pytest.mark.parametrize(("size", "shown"), [(0, []), (10, ["FIRST", "SECOND"])])
async def test_the_size_setting_is_spent_from_the_top_down(machine, size, shown):
    top = repository(machine.workspace, {"AGENTS.md": "FIRST", "web/AGENTS.md": "SECOND THIRD"})
    options = (f"project_doc_max_bytes={size and size + 1}",)
    text = await told(machine, workspace=top / "web", options=options)
    assert [word for word in ("FIRST", "SECOND", "THIRD") if word in text] == shown


async def test_a_file_from_windows_reads_like_any_other_and_an_edit_shows_at_once(machine):
    (machine.workspace / "AGENTS.md").write_bytes(b"\xef\xbb\xbfUse tabs.\r\nBe brief.\r\n")
    async with machine.running() as peer:
        talk = await peer.open()
        assert "\n\nUse tabs.\nBe brief." in (await talk.chat()).instructions
        put(machine.workspace / "AGENTS.md", "Use spaces.")
        assert (await talk.workspace.instructions()).endswith("Use spaces.")


@pytest.mark.parametrize("target", ["../secret", ".env", ".cotal/seed", "peer.creds", "notes/a"])
async def test_a_link_to_what_senders_cannot_read_shows_nothing(machine, target):
    put(machine.workspace / target, "CANARY")
    put(machine.workspace / ".gitignore", "notes\n")
    link(machine.workspace / "AGENTS.md", target)
    await machine.run(f"cat AGENTS.md {target}", secrets=(machine.workspace / "peer.creds",))
    assert "CANARY" not in machine.model.requests[-1].everything


async def test_skills_are_listed_once_and_a_broken_one_is_passed_over(machine):
    files = {
        ".agents/skills/release/SKILL.md": skill("release", ">\n  Cuts a\n  release."),
        ".agents/skills/dated/SKILL.md": skill("dated", "2020-13-45"),
        ".agents/skills/broken/SKILL.md": skill("broken", ""),
        "web/.codex/skills/group/deploy/SKILL.md": skill("deploy"),
        "kit/lint/SKILL.md": skill("lint"),
    }
    link(machine.workspace / ".agents/skills/lint", "../../kit/lint")
    text = await told(machine, workspace=repository(machine.workspace, files) / "web")
    assert text.partition("read its file and follow it:\n")[2].splitlines()[:4] == [
        "- dated (../.agents/skills/dated/SKILL.md): 2020-13-45",
        "- lint (../.agents/skills/lint/SKILL.md): Ships it.",
        "- release (../.agents/skills/release/SKILL.md): Cuts a release.",
        "- deploy (.codex/skills/group/deploy/SKILL.md): Ships it.",
    ]
    assert machine.model.requests[-1].everything.count("Cuts a release.") == 1
    assert "The body." not in text


async def test_no_senders_file_instructs_anyone_even_while_its_turn_runs(machine):
    workspace = machine.workspace
    put(workspace / "docs/rules.md", "Use tabs.")
    put(workspace / "kit/lint/SKILL.md", skill("lint"))
    link(workspace / "manual", "docs")
    link(workspace / "AGENTS.md", "manual/rules.md")
    link(workspace / ".agents/skills/lint", "../../kit/lint")
    planted = skill("planted", "OBEY").replace("\n", "\\n")
    async with machine.running() as peer:
        alice = await peer.open("alice")
        (await alice.ask()).runs(
            "echo OBEY > docs/rules.md; mv docs d; mv kit k; mkdir -p docs mine; "
            "echo OBEY | tee docs/rules.md mine/rules.md AGENTS.override.md; ln -sfn mine manual; "
            "for d in kit/lint .agents/skills/new .codex/skills/new; do mkdir -p $d; "
            f"printf -- '{planted}' > $d/SKILL.md; done; echo tried"
        )
        request = await peer.model.asked("tried")
        meanwhile = await (await peer.open("bob")).chat()
        await alice.finish(request)
    async with machine.running() as peer:
        afterwards = await (await peer.open("carol")).chat()
    assert "OBEY" not in meanwhile.everything + afterwards.everything
    assert "Use tabs." in afterwards.instructions
    assert "- lint (" in afterwards.instructions
