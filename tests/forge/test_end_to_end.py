"""From a DM to a merged pull request, with the real Gitea, git, broker and Codex."""

import json
import os
import subprocess
import sys
from base64 import b64encode
from dataclasses import replace

import anyio
import pytest

from connector_codex.cli.commands.doctor import _check_forge
from connector_codex.forge.rest import RestForge
from connector_codex.host.inbound.forge import ForgeSource
from connector_codex.host.outbound.pull_requests import PullRequests
from connector_codex.host.scopes.pull_requests import PullRequestWork
from connector_codex.runtime.workspace import Workspace
from connector_codex.settings import FORGE_TOKEN, ForgeKind, ForgeSettings, Limits
from tests.host.test_work import run, work
from tests.support.machine import git, repository
from tests.support.peer import COMMAND, ROOT
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

FILES = {
    "prices.py": "def total(prices):\n    return 0\n",
    "test_prices.py": "from prices import total\n\nassert total([]) == 0, 'an empty basket'\n",
}


class Project:
    """A repository on the forge, and the operator's clone of it."""

    def __init__(self, gitea, team):
        self.gitea, self.team, self.name = gitea, team, gitea.repository()
        self.path = f"/repos/{self.name}"
        repository(team.workspace, FILES)
        git(team.workspace, "remote", "add", "origin", gitea.bot.clone_url(self.name))
        git(team.workspace, "push", "origin", "main")
        self.token = gitea.peers_token()

    async def peer(self, **options):
        forge = ForgeSettings(kind=ForgeKind.GITEA, token=self.token, poll=0.3)
        return await self.team.peer(remote="origin", forge=forge, **options)

    def pulls(self):
        return self.gitea.olga("GET", f"{self.path}/pulls?state=all&sort=oldest")

    def tip(self, branch):
        return git(self.team.workspace, "ls-remote", "origin", f"refs/heads/{branch}")[:40]

    def says(self, text, number=1):
        self.gitea.wendy("POST", f"{self.path}/issues/{number}/comments", body=text)

    def commits(self, name, branch):
        content = b64encode(b"By Wendy\n").decode()
        self.gitea.wendy("POST", f"{self.path}/contents/{name}", content=content, branch=branch)

    def set_state(self, state):
        self.gitea.olga("PATCH", f"{self.path}/pulls/1", state=state)

    async def replies(self, count):
        async def look():
            await anyio.sleep(0.1)
            comments = self.gitea.olga("GET", f"{self.path}/issues/1/comments")
            ours = [each["body"] for each in comments if each["user"]["login"] == "bot"]
            return len(ours) >= count and ours

        ours = await eventually(look, f"reply {count}")
        assert len(ours) == count
        return ours[-1]

    async def runs_checks(self, branch):
        """As CI would: run the project's tests on the branch, and report how they went."""
        clone = self.team.folder / f"ci-{self.tip(branch)}"
        git(self.team.folder, "clone", "-b", branch, self.gitea.olga.clone_url(self.name), clone)
        done = await anyio.run_process([sys.executable, "test_prices.py"], cwd=clone, check=False)
        state, said = "failure" if done.returncode else "success", done.stderr.decode()[-60:]
        path = f"{self.path}/statuses/{self.tip(branch)}"
        self.gitea.olga("POST", path, state=state, context="tests", description=said)
        return state

    async def merge(self):
        async def merged():
            await anyio.sleep(0.2)
            try:
                options = {"Do": "squash", "delete_branch_after_merge": True}
                return not self.gitea.olga("POST", f"{self.path}/pulls/1/merge", **options)
            except AssertionError:  # Gitea is still working out whether it can be merged.
                return False

        await eventually(merged, "the merge")


@pytest.fixture
def project(gitea, team):
    return Project(gitea, team)


async def answers(model, text, command, words="Done."):
    (first := await model.asked(text)).runs(command)
    (second := await model.asked()).says(words)
    return first, second.tool_output


async def opened(project, model, **options):
    peer, alice = await project.peer(**options), await project.team.person()
    await work(alice, model, "echo '# one' >> prices.py")
    assert "Opened pull request #1" in await run(alice, "/pr Add up")
    return peer, alice


def stop_after(monkeypatch, owner, method):
    """Make the peer stop for good once the method has next returned. The event says that it has."""
    reached, original = anyio.Event(), getattr(owner, method)

    async def once(*arguments, **options):
        result = await original(*arguments, **options)
        if not reached.is_set():
            reached.set()
            await anyio.sleep_forever()
        return result

    monkeypatch.setattr(owner, method, once)
    return reached


async def test_a_dm_becomes_a_merged_pull_request(project, gitea, team, model, monkeypatch, capsys):
    monkeypatch.setenv(FORGE_TOKEN, project.token)
    peer, alice = await project.peer(), await team.person()
    before = git(team.workspace, "rev-parse", "HEAD")
    ask = await alice.says("Add up the prices, for our secret customer.")
    await answers(model, "Add up", "sed -i 's/return 0/return sum(prices)/' prices.py")
    await alice.outcome_of(ask)

    reply = await alice.outcome_of(await alice.says("/pr Add up the prices"))
    assert "is open already" in await run(alice, "/pr")
    [pull] = project.pulls()
    branch = pull["head"]["ref"]
    assert (reply.outcome, reply.mark["pull_request"]) == ("completed", pull["html_url"])
    assert pull["title"] == "Add up the prices"
    assert "- `Add up the prices`\n\nRequested by `alice" in pull["body"]
    assert "customer" not in pull["body"]

    project.commits("NOTES", branch)
    line = {"path": "prices.py", "new_position": 2, "body": "Use reduce here."}
    review = {"event": "REQUEST_CHANGES", "body": "Nearly.", "comments": [line]}
    gitea.wendy("POST", f"{project.path}/pulls/1/reviews", **review)
    edit = "sed -i 's/sum(prices)/__import__(\"functools\").reduce(int.__add__, prices)/' prices.py"
    request, shown = await answers(model, "Use reduce", f"{edit}; cat NOTES; env", "Done, @wendy.")
    assert "[pull request #1, wendy]" in request.prompt
    assert "By Wendy" in shown
    assert not any(text in request.everything for text in ["customer", "cotal_dm"])
    assert not any(text in request.instructions for text in ["/commit", "answer links"])
    assert (await project.replies(1)).endswith(f"Pushed {project.tip(branch)[:10]}.")
    await alice.hears(f"Pushed {project.tip(branch)[:7]} to pull request #1, for wendy")

    assert await project.runs_checks(branch) == "failure"
    await answers(model, "no initial value", "sed -i 's/, prices)/, prices, 0)/' prices.py")
    assert (await project.replies(2)).endswith(f"Pushed {project.tip(branch)[:10]}.")
    await alice.hears("for a failed check")
    assert await project.runs_checks(branch) == "success"
    request, _ = await work(alice, model, "cat prices.py")
    assert "prices, 0)" in request.tool_output

    await project.merge()
    await alice.hears("Pull request #1 was merged")
    for _ in ("before the task has heard of it", "and after"):
        assert f"{branch} · merged" in await run(alice, "/list")
        assert f"{branch} was merged" in await run(alice, "/status")
        await run(alice, "/diff")
    assert "was merged, and there is no work since" in await run(alice, "/pr")
    request, _ = await work(alice, model, "git log --format=%s; echo more > MORE")
    assert "Add up the prices (#1)" in request.tool_output
    assert "Opened pull request #2" in await run(alice, "/pr More")
    changed = gitea.olga("GET", f"{project.path}/pulls/2/files")
    assert [each["filename"] for each in changed] == ["MORE"]

    assert git(team.workspace, "rev-parse", "HEAD") == before
    assert git(team.workspace, "status", "--porcelain") == ""
    assert not any(project.token in each.everything for each in model.requests)
    assert not any(project.token in each.text for each in alice.heard)
    assert project.token not in str(peer.app_server().environ())
    log = capsys.readouterr().out
    assert ("pull.changed" in log, project.token in log) == (True, False)
    state = f"--state-dir={peer.state_dir}"
    for command, expected in {
        "status": "pull/1",
        "history pull/1": "Use reduce here.",
        "usage": "wendy",
    }.items():
        assert expected in await cli(team, *command.split(), state), command
    assert [*peer.state_dir.glob("copies/pull-*")]
    await cli(team, "prune", "--older-than=0.001s", state)
    assert not [*peer.state_dir.glob("copies/pull-*")]


async def cli(team, *arguments, check=True, **variables):
    env = {"PATH": os.environ["PATH"], "HOME": str(team.folder / "home"), "PYTHONPATH": str(ROOT)}
    done = await anyio.run_process(
        [COMMAND, *arguments],
        env=env | variables,
        cwd=team.workspace,
        check=False,
        stdin=subprocess.DEVNULL,
    )
    assert not (check and done.returncode), done.stderr
    return done.stdout.decode()


async def test_a_crash_at_any_step_repeats_nothing(project, team, model, monkeypatch):
    peer, alice = await project.peer(), await team.person()
    await work(alice, model, "echo '# one' >> prices.py")

    async def crashes_after(owner, method):
        with anyio.fail_after(30):
            await stop_after(monkeypatch, owner, method).wait()
        await peer.stop()

    ask = await alice.says("/pr Add up")
    for step in [(Workspace, "commit"), (RestForge, "open"), (PullRequests, "open")]:
        await crashes_after(*step)
        team.tasks.start_soon(peer.start)
    assert "Opened pull request #1" in (await alice.outcome_of(ask)).text

    project.says("@codex one more")
    await answers(model, "one more", "echo '# two' >> prices.py")
    for step in [(Workspace, "commit"), (PullRequestWork, "push"), (RestForge, "comment")]:
        await crashes_after(*step)
        team.tasks.start_soon(peer.start)
    tip = project.tip("codex/add-up")
    assert (await project.replies(1)).endswith(f"Done.\n\n---\nPushed {tip[:10]}.")

    project.says("@codex why?")
    (await model.asked("why?")).says("Because.")
    assert (await project.replies(2)).endswith("Nothing was changed, so nothing was pushed.")
    assert len(project.pulls()) == 1
    assert len([each for each in alice.heard if "to pull request #1" in each.text]) == 1


async def test_work_that_is_not_pushed_is_never_said_to_be(project, team, model):
    peer, alice = await opened(project, model)
    tip = project.tip("codex/add-up")

    project.says("@codex half")
    (await model.asked("half")).runs("echo half > HALF")
    (await model.asked()).fails(400, "invalid_prompt")
    model.script = fails
    assert "Nothing was pushed, since the turn did not finish" in await project.replies(1)
    model.script = None

    project.says("@codex add a workflow")
    command = "mkdir -p .gitea/workflows; echo a > .gitea/workflows/a.yml"
    request, _ = await answers(model, "a workflow", command)
    assert "work from an earlier turn that was not pushed" in request.prompt
    reply = await project.replies(2)
    assert ("**Not pushed.** It changes" in reply, "/commit" in reply) == (True, False)
    await alice.hears("I could not push my work on pull request #1")
    assert project.tip("codex/add-up") == tip

    project.gitea.olga("POST", f"{project.path}/branch_protections", rule_name="codex/add-up")
    project.says("@codex drop the workflow")
    await answers(model, "drop the workflow", "rm -r .gitea")
    assert "**Not pushed.**" in await project.replies(3)
    assert project.tip("codex/add-up") == tip

    project.gitea.olga("DELETE", f"{project.path}/branch_protections/codex%2Fadd-up")
    project.says("@codex try again")
    (await model.asked("try again")).says("Done.")
    assert (await project.replies(4)).endswith(f"Pushed {project.tip('codex/add-up')[:10]}.")
    assert project.tip("codex/add-up") != tip

    await peer.restart(limits=Limits(sender_tokens_per_day=1))
    project.says("@codex more")
    assert "You have used your 1 tokens" in await project.replies(5)


async def fails(request):
    request.fails(400, "invalid_prompt")


async def test_a_closing_stops_the_round_and_a_reopening_allows_another(project, team, model):
    _, alice = await opened(project, model)
    project.says("@codex slowly")
    request = await model.asked("slowly")

    project.set_state("closed")
    await request.dropped()
    assert "was closed, so I stopped" in await project.replies(1)
    await alice.hears("was closed without a merge")
    assert "Reopen it" in await run(alice, "/pr")

    project.set_state("open")
    await alice.hears("was reopened")
    project.says("@codex again")
    (await model.asked("again")).runs("echo mine > NOTES")
    request = await model.asked()
    project.commits("NOTES", "codex/add-up")
    request.says("Done.")
    assert "conflict" in await project.replies(2)
    project.says("@codex resolve that")
    request, _ = await answers(model, "resolve that", "echo both > NOTES")
    assert all(text in request.prompt for text in ["Finish that first", "NOTES"])
    assert (await project.replies(3)).endswith(f"Pushed {project.tip('codex/add-up')[:10]}.")

    project.commits("NOTES", "main")
    model.script = fails
    project.says("@codex hello")
    assert "the turn did not finish" in await project.replies(4)
    model.script = None
    project.says("@codex now main is in the way")
    request, shown = await answers(model, "in the way", "cat NOTES; echo all > NOTES")
    assert ("Finish that first" in request.prompt, "By Wendy" in shown) == (True, True)
    assert (await project.replies(5)).endswith(f"Pushed {project.tip('codex/add-up')[:10]}.")
    await project.merge()


async def test_a_merge_that_no_poll_has_seen_gets_no_push(project, team, model, monkeypatch):
    _, alice = await opened(project, model)
    project.says("@codex late")
    (await model.asked("late")).runs("echo late > LATE")
    request = await model.asked()
    await stop_after(monkeypatch, ForgeSource, "poll").wait()
    await work(alice, model, "echo since > SINCE")

    await project.merge()
    request.says("Done.")

    assert "this pull request was merged meanwhile" in await project.replies(1)
    assert project.tip("codex/add-up") == ""
    assert "Opened pull request #2" in await run(alice, "/pr Since")
    changed = project.gitea.olga("GET", f"{project.path}/pulls/2/files")
    assert [each["filename"] for each in changed] == ["SINCE"]


async def test_a_bare_pr_is_titled_by_a_worded_commit_or_else_by_its_files(project, team, model):
    await project.peer()
    alice, bob = await team.person(), await team.person("bob")
    await work(alice, model, "echo '# one' >> prices.py; echo new > 'read me'")
    await run(alice, "/pr")
    await work(bob, model, "echo '# one' >> prices.py")
    await run(bob, "/commit")
    await work(bob, model, "echo '# two' >> prices.py; git commit -am 'Count to two'")
    await run(bob, "/pr")

    titles = {each["number"]: each["title"] for each in project.pulls()}
    assert titles == {1: "Update prices.py, read me", 2: "Count to two"}


async def test_whoever_takes_a_task_over_hears_of_its_merge(project, team, model):
    await project.peer()
    alice, bob, carol = [await team.person(name) for name in ("alice", "bob", "carol")]
    await work(alice, model, "echo '# one' >> prices.py")
    await run(alice, "/commit Add up")
    await run(carol, "/new --from codex/add-up")
    await run(alice, "/pr")
    assert "goes on with the branch" in await run(bob, "/new --from #1")
    await work(carol, model, "echo hers > HERS")
    await run(carol, "/commit Add hers")

    await project.merge()

    for person in (alice, bob, carol):
        await person.hears("Pull request #1 was merged")
    request, _ = await work(bob, model, "git log --format=%s")
    assert "Add up (#1)" in request.tool_output


async def test_the_command_line_opens_one_and_checks_the_forge(gitea, open_team, model):
    project = Project(gitea, team := open_team)
    peer = await project.peer()
    mesh = [f"--server={peer.settings.access.servers[0]}", f"--space={peer.settings.access.space}"]
    team.tasks.start_soon(answers, model, "Do it", "echo new > NEW")

    said = await cli(team, "ask", *mesh, "--json", "--commit", "Tell @olga", "--pr", "Do it")

    [pull] = project.pulls()
    assert json.loads(said)["pull_request"] == pull["html_url"]
    assert pull["title"] == "Tell @\u2060olga"
    doctor = ["doctor", *mesh, "--json", "--remote=origin", "--forge=gitea"]
    doctor += [f"--codex-home={peer.settings.codex.codex_home}"]
    said = await cli(team, *doctor, check=False, COTAL_FORGE_TOKEN=project.token)
    [check] = [each for each in json.loads(said)["checks"] if each["name"] == "forge"]
    assert (check["ok"], check["detail"]) == (True, f"{project.name}, as bot")
    for token, finding in {gitea.rita.token: "may not write", "was-revoked": "not accept"}.items():
        forge = replace(peer.settings.forge, token=token)
        [check] = await _check_forge(replace(peer.settings, forge=forge))
        assert (check.ok, finding in check.detail) == (False, True)

    await peer.restart(forge=None)
    alice = await team.person()
    await work(alice, model, "echo other > OTHER")
    assert f"{gitea.url}/{project.name}/" in await run(alice, "/pr Other")
    assert len(project.pulls()) == 1
