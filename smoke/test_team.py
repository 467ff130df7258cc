"""Teams under `up`, with a home for each member.

In the first, each has a network namespace too. Those are joined by a bridge and have no other link,
so the stand-in answers.
"""

import json
import subprocess
from contextlib import AsyncExitStack, ExitStack, suppress

import psutil
import pytest

from tests.support.machine import put, repository
from tests.support.peer import answering
from tests.support.user import COTAL_CODEX, User
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

HOST = "192.0.2.1"


class Network:
    def __init__(self, folder, stack):
        self._folder, self._stack, self._machines = folder, stack, 1
        self._hub, self._in_hub = self._namespace("unshare", "--map-root-user", "--net")
        self._run(self._in_hub, "link add name hub type bridge", f"addr add {HOST}/24 dev hub")
        self._run(self._in_hub, "link set hub up", "link set lo up")
        self.host = self._user("host", self._in_hub)

    def machine(self, name):
        self._machines += 1
        pid, inside = self._namespace(*self._in_hub, "unshare", "--net")
        cable = f"link add name to{self._machines} type veth peer name eth0 netns {pid}"
        self._run(self._in_hub, cable, f"link set to{self._machines} master hub up")
        self._run(inside, f"addr add 192.0.2.{self._machines}/24 dev eth0", "link set eth0 up")
        return self._user(name, inside)

    def _namespace(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self._stack.enter_context(
            subprocess.Popen([*command, "sh", "-c", "echo; cat"], **pipes)
        )
        assert holder.stdout.readline()
        return holder.pid, ("nsenter", f"-t{holder.pid}", "-U", "-n", "--preserve-credentials")

    def _run(self, inside, *lines):
        for line in lines:
            subprocess.run([*inside, "/bin/ip", *line.split()], check=True)

    def _user(self, name, inside):
        user = User(self._folder / name)
        user.program = (*inside, *COTAL_CODEX)
        return user


@pytest.fixture
def network(folder):
    with ExitStack() as stack:
        yield Network(folder, stack)


def is_running(up, command):
    for process in psutil.Process(up.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline() == command.split():
                return True
    return False


@pytest.mark.timeout(600)
async def test_five_join_by_their_links_and_one_is_removed_in_mid_turn(network):
    host, names = network.host, ["ada", "bo", "cy", "di", "eve"]
    repository(host.workspace)
    machines = {name: network.machine(name) for name in names}

    async def invite(*arguments):
        result = await host.runs("invite", *arguments)
        assert (result.code, result.err, result.out.count("\n")) == (0, "", 1)
        return result.out.strip()

    async with AsyncExitStack() as running:
        start = running.enter_async_context
        up = await start(host.starts("up", "--listen", f"{HOST}:4222"))
        await up.shows("is online")
        links, chats = {}, {}
        for name, machine in machines.items():
            links[name] = await invite(name)
            chats[name] = chat = await start(machine.starts("chat", "--link", links[name]))
            await chat.types(f"!echo {name} > mine; echo $((6 * 7))x\n")
            await chat.shows("42x")

        laptop = network.machine("laptop")
        assert "used on another machine" in (await laptop.runs("who", "--link", links["ada"])).err
        second = await laptop.runs("chat", "--link", await invite("Ada"), input="/diff\n")
        assert ("+ada" in second.out, "+bo" in second.out) == (True, False)
        asks = [await each.runs("ask", "--json", "Hi") for each in (machines["ada"], laptop)]
        assert [json.loads(ask.out)["conversation"] for ask in asks] == ["ask", "ask-m2"]
        assert "you are ada on" in (await laptop.runs("doctor")).out
        assert "runs on the host" in (await laptop.runs("status")).err

        await chats["bo"].types("!sleep 1001; echo $((7 * 8))x\n")
        await chats["eve"].types("!sleep 1002\n")
        await eventually(lambda: is_running(up, "sleep 1001") and is_running(up, "sleep 1002"))
        assert (await host.runs("revoke", "eve")).code == 0
        assert (is_running(up, "sleep 1001"), is_running(up, "sleep 1002")) == (True, False)
        removed = await chats.pop("eve").ends()
        assert (removed.code, "revoked your invitation" in removed.err) == (1, True), removed.err
        assert "revoked your invitation" in (await machines["eve"].runs("ask", "Hi")).err

        for process in psutil.Process(up.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if process.cmdline() == ["sleep", "1001"]:
                    process.terminate()
        await chats["bo"].shows("56x")
        for name, chat in chats.items():
            await chat.types("!echo still-$(cat mine)\n")
            await chat.process.stdin.aclose()
            result = await chat.ends()
            assert (result.code, f"still-{name}" in result.out) == (0, True), result.err
            assert "eve" not in (result.out + result.err).split()
        people = json.loads((await host.runs("people", "--json")).out)
        assert {each["name"]: each["machines"] for each in people} == {
            "ada": 2,
            "bo": 1,
            "cy": 1,
            "di": 1,
        }


@pytest.mark.timeout(600)
async def test_invitations_carry_a_second_peer_files_approvals_and_removals(user, folder, model):
    repository(user.workspace, {"Cargo.toml": ""})
    put(user.home / ".cargo/registry/private", "the operator's crate")
    up = (
        "up",
        "--headless",
        "--approvals=ask",
        "--operator=bo",
        "--codex-home",
        model.profile(user.home),
    )
    bo, eve, rita = (User(folder / name) for name in ("bo", "eve", "rita"))

    async def invite(*arguments):
        return (await user.runs("invite", *arguments)).out.strip()

    async def reads_the_cache(person, *flags):
        async with person.starts("ask", *flags, "Look in the cache.") as ask:
            (await model.asked("Look in the cache.")).runs("cat ~/.cargo/registry/private")
            (request := await model.asked("Process exited")).says("Seen.")
            await ask.ends()
        return "the operator's crate" in request.tool_output

    async with AsyncExitStack() as running:
        start = running.enter_async_context
        host = await start(user.starts(*up))
        await host.shows("is online")
        assert await reads_the_cache(user)
        assert not await reads_the_cache(bo, "--link", await invite("bo"))

        attached = put(folder / "large.txt", "x" * 3_000_000)
        async with bo.starts("ask", "--file", attached, "Count it.") as ask:
            request = await model.asked("Count it.")
            assert "Invitations prove these names." in request.everything
            request.says("Counted.")
            assert (await ask.ends()).out == "Counted.\n"

        bos = await start(bo.starts("chat"))
        eves = await start(eve.starts("chat", "--link", await invite("eve"), "--to", "#general"))
        await eves.types("@codex Fetch it.\n")
        (await model.asked("Fetch it.")).runs("curl -s https://unlisted.invalid/")
        code = (await bos.shows(r"/approve (\w+)"))[1]
        assert "Only an operator" in (await eve.runs("ask", f"/approve {code}")).err
        await bos.types(f"/deny {code}\n/to #general\n")
        (await model.asked("Process exited")).runs("sleep 1003")
        await eventually(lambda: is_running(host, "sleep 1003"))
        await bos.types("@codex Mine too.\n")
        await eventually(lambda: "Mine too." in eves.err)
        await user.runs("revoke", "eve")
        assert not is_running(host, "sleep 1003")
        (await model.asked("Mine too.")).says("Yours is done.")
        await bos.shows("Yours is done.")

        ritas = await invite("rita", "--role", "review")
        flags = ("--link", ritas, "--codex-home", model.profile(rita.home))
        assert "is for rita" in (await rita.runs("join", *flags, "--name", "codex")).err
        repository(rita.workspace)
        second = await start(rita.starts("join", *flags))
        await second.shows("peer.online")
        async with bo.starts("ask", "--to", "role:review", "Review it.") as ask:
            (await model.asked("Review it.")).says("Reviewed.")
            assert (await ask.ends()).out == "Reviewed.\n"

        await start(eve.starts("ask", "--link", await invite("zed"), "--to", "rita", "Hold on."))
        (await model.asked("Hold on.")).runs("sleep 1004")
        await eventually(lambda: is_running(second, "sleep 1004"))
        await user.runs("revoke", "zed")
        await eventually(lambda: not is_running(second, "sleep 1004"))
        assert "rita" in (await rita.runs("status")).out

        await bos.types("/model costly\n")
        await bos.shows("is now costly")

        # Someone who is removed while the host is down has their open request refused.
        await start(eve.starts("ask", "--link", await invite("mal"), "Never finish this."))
        await model.asked("Never finish this.")
        host.process.kill()
        await host.process.wait()
        assert (await user.runs("revoke", "mal")).code == 0
        model.script, asked = answering("Back again."), len(model.requests)
        await (await start(user.starts(*up, "--allow-model=cheap"))).shows("is online")
        await bos.types("@codex Still there?\n")
        await bos.shows("Back again.")
        assert not any("Never finish" in each.everything for each in model.requests[asked:])
        assert model.requests[-1].model == model.name
        async with bo.starts("chat", terminal=True) as at_a_terminal:
            await at_a_terminal.shows("codex> ")
            await user.runs("revoke", "bo")
            assert "revoked your invitation" in (await at_a_terminal.ends()).out.splitlines()[-1]
        await user.runs("revoke", "rita")
        assert "revoked your invitation" in (await second.ends()).err.splitlines()[-1]
