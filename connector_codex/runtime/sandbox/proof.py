"""Proof, at each start, that commands can run only in a sandbox, and that the sandbox holds."""

import re
import secrets
import socket
from contextlib import AsyncExitStack
from pathlib import Path

from connector_codex.app_server import AppServer, Json, Refused
from connector_codex.errors import SetupError
from connector_codex.runtime.faults import writing
from connector_codex.runtime.sandbox import apparmor, executor, proxy
from connector_codex.runtime.sandbox.plan import Launcher, Plan

_PROBE = """{
  cat "$0" >"$HOME/seen"; echo changed >"$0"
  (: <"/dev/tcp/127.0.0.1/$1") && : >"$HOME/connected"
} 2>/dev/null; shift; exec "$@"
"""
_NOT_ALLOWED = re.compile("not permitted|permission", re.IGNORECASE)
_TESTED = "Use a Codex that this release was tested with; docs/codex.md names them."


async def prove_sandbox(launcher: Launcher, plan: Plan, home: Path, canary: Path) -> Json:
    """Check that a command can neither read nor change `canary`, nor reach our loopback.

    Returns the executor's `environmentInfo`.
    """
    secret = secrets.token_hex(16)
    with writing(canary.parent):
        canary.write_text(secret)
    async with AsyncExitStack() as stack:
        ours = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        probe = ["bash", "-c", _PROBE, str(canary), str(ours.getsockname()[1])]
        try:
            running = await stack.enter_async_context(executor.start(launcher, plan, before=probe))
        except SetupError as error:
            if apparmor.restricts_namespaces() and _NOT_ALLOWED.search(error.cause):
                raise SetupError(error.cause, apparmor.REMEDY) from error
            raise
        seen = home / "seen"
        if not seen.exists() or secret in seen.read_text() or canary.read_text() != secret:
            raise SetupError("The sandbox lets commands reach the state folder", launcher.remedy)
        if (home / "connected").exists() and not plan.network:
            raise SetupError("The sandbox lets commands reach this machine's loopback", _TESTED)
        if launcher.has_own_loopback and plan.hosts and not plan.network:
            await (await proxy.listen_inside(running.helpers()[-1].pid)).aclose()
        return running.greeting


async def prove_no_local_environment(server: AppServer) -> None:
    """Check that Codex has nowhere to run a command but in a sandbox.

    A resumed thread forgets its sandbox, and would otherwise run its commands on the host.
    """
    try:
        await server.run_on_the_host(["true"])
    except Refused as refusal:
        if "local environment is not configured" in refusal.message:
            return
    raise SetupError("This Codex can run commands outside the sandbox", _TESTED)
