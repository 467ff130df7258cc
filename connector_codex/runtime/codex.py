"""The operator's Codex, set up so that strangers can be allowed to talk to it.

`Codex.prepare` checks the settings and writes a private Codex home. `launch` runs an app-server
there, and may be called again after that one dies. Each scope then gets a `workspace`, and
`open_thread` ties a thread to it with a token. That token is the thread's only way to run a command
or call an MCP tool, and `revoke` takes it away.
"""

import json
import re
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from subprocess import DEVNULL
from typing import TYPE_CHECKING

import anyio

from connector_codex import app_server
from connector_codex.app_server import AppServer, Environment, Gone, Json, Refused
from connector_codex.errors import SetupError, ungrouped
from connector_codex.runtime import killed_turn_cleanup
from connector_codex.runtime.config import codex_log, machine_config, organisation, secrets
from connector_codex.runtime.config.account import Account, find_account, login_files
from connector_codex.runtime.config.binary import Binary, find_binary
from connector_codex.runtime.config.files import merge
from connector_codex.runtime.config.home import PrivateHome
from connector_codex.runtime.config.hooks import Hooks, files_named
from connector_codex.runtime.config.profile import Profile, read_profile
from connector_codex.runtime.faults import writing
from connector_codex.runtime.mcp.placement import Server, place_servers
from connector_codex.runtime.protected import Protected
from connector_codex.runtime.sandbox.bridge import Bridge
from connector_codex.runtime.sandbox.proof import prove_no_local_environment, prove_sandbox
from connector_codex.runtime.sandbox.sandbox import TurnHooks
from connector_codex.runtime.scripts import limit_scripts
from connector_codex.runtime.threads import Thread, ThreadSetup
from connector_codex.runtime.workspace import (
    Workspace,
    Workspaces,
    check_folders,
    move_checkouts,
    remove_placeholders,
)
from connector_codex.settings import CodexSettings
from connector_codex.state import StateFolder
from connector_codex.system.paths import real
from connector_codex.system.tasks import background

if TYPE_CHECKING:
    from connector_codex.runtime.mcp.proxy import McpProxy

CLIENT = {"name": "cotal-codex", "version": "1"}

_CHECK_TIMEOUT = 30
"""Seconds for Codex to load its settings. It may first fetch an organisation's requirements."""
_UNKNOWN = re.compile(r"unknown configuration field `(.+?)`")


class Codex:
    def __init__(
        self,
        settings: CodexSettings,
        binary: Binary,
        profile: Profile,
        account: Account,
        protected: Protected,
    ) -> None:
        self.account = account
        self.model = profile.model
        self.effort: str | None = profile.config.get("model_reasoning_effort")
        self.lists_models = profile.lists_models
        """Whether Codex's list of models describes the provider in use."""
        servers = place_servers(settings)
        self._mcp_proxy = _mcp_proxy_for(servers) if servers else None
        self._secrets = frozenset(secrets.of_profile(profile)).union(
            *map(secrets.of_login, login_files(settings)), *(s.listing.secrets for s in servers)
        )
        self._settings = settings
        self._binary = binary
        self._profile = profile
        self._state = real(settings.state_dir)
        self._hooks = (
            Hooks.read(settings.hooks, real(settings.workspace)) if settings.hooks else None
        )
        self._trusted_hooks: Json = {}
        self._overrides: Json = {}
        self._has_run = False
        self._greeting: Json = {}
        self._bridge = Bridge()
        self._open_threads: dict[Thread, TurnHooks] = {}
        self._environment_ids = (f"sandbox-{number}" for number in count(1))
        self._home = PrivateHome(self._state / "codex", profile, account, self._hooks)
        self.protected = self._with_own_paths(protected, servers)
        self.workspaces = Workspaces(settings, binary, profile, self.protected, self._hooks)
        with writing(self._state):
            self._state.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.workspaces.temp.mkdir(exist_ok=True)
            saved = replace(settings, secrets=self.protected.secret, trusted=self.protected.trusted)
            StateFolder(self._state).save_settings(saved)
            move_checkouts(self._state)
            if self._home.was_written_by_0_1_0:
                remove_placeholders(real(settings.workspace))
        self._home.write()

    @classmethod
    def prepare(cls, settings: CodexSettings) -> "Codex":
        """Check the settings and write the private home. Raises `SetupError`, or `LoggedOut`."""
        killed_turn_cleanup.move_planted_files_aside(real(settings.state_dir))
        killed_turn_cleanup.forget_notes(real(settings.state_dir))
        binary = find_binary(settings.codex_bin)
        profile = read_profile(settings)
        check_folders(settings)
        account = find_account(settings, profile)
        return cls(settings, binary, profile, account, Protected.named_in(settings))

    @property
    def secrets(self) -> frozenset[str]:
        """Every secret value that we have seen. One that has been replaced may still be valid."""
        # The files are read each time, since Codex renews a login's tokens by itself.
        self._secrets = self._secrets.union(*map(secrets.of_login, login_files(self._settings)))
        return self._secrets

    @property
    def databases(self) -> list[Path]:
        return databases_in(self._home.path)

    @property
    def unknown_settings(self) -> list[str]:
        """The profile's settings that a launch left out, because Codex does not know them."""
        return self._home.unknown

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[AppServer]:
        """Run an app-server that is logged in, trusts our hooks, and has proved its sandbox.

        Every sandbox ends with it.
        """
        if not self._has_run:
            await self.workspaces.clear_temp()
        elif self.has_new_login():
            self.account = self._home.account = find_account(self._settings, self._profile)
            self._home.write()
        self._home.follow_machine_config()
        codex_log.delete(self._home.path)
        self._open_threads.clear()
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._bridge.listening())
            if self._mcp_proxy:
                await stack.enter_async_context(self._mcp_proxy.listening())
            try:
                server = await self._start(stack)
                await anyio.to_thread.run_sync(codex_log.keep_only_warnings, self._home.path)
                await self._log_in_and_prove(server)
            except (Gone, Refused) as error:
                if self._has_run:
                    raise
                raise self._home.explain(str(error)) from error
            self._has_run = True
            async with background() as tasks:
                tasks.start_soon(limit_scripts, server, self._settings.max_memory, self._tell)
                yield server

    def has_new_login(self) -> bool:
        """Whether someone has logged in since the last launch. Only another launch takes it up."""
        try:
            return find_account(self._settings, self._profile) != self.account
        except SetupError:
            return False

    def workspace(self, scope: str, saved: Path | None, hooks: TurnHooks) -> Workspace:
        """Open a scope's workspace, which costs nothing until a command runs there.

        `saved` is the folder that the scope's thread was last in.
        """
        return self.workspaces.open(scope, saved, hooks, self._greeting)

    async def open_thread(
        self,
        server: AppServer,
        workspace: Workspace,
        *,
        thread_id: str | None,
        instructions: str,
        tools: Sequence[Json],
        model: str | None = None,
    ) -> Thread:
        """Start a thread in the workspace, or resume `thread_id` there."""
        self._home.follow_machine_config()
        if self.account.kind == "chatgpt":  # Codex renews the login's managed settings as it runs.
            await self._follow_organisation(server)
        # A new id each time, since adding an old one again does not reach a loaded thread.
        environment = Environment(next(self._environment_ids), workspace.cwd)
        token = self._bridge.admit(workspace.sandbox)
        proxy = self._mcp_proxy
        servers = proxy.admit(token, workspace.sandbox.hooks) if proxy else {}
        setup = ThreadSetup(
            config=merge(self._overrides, {"hooks": self._trusted_hooks, "mcp_servers": servers}),
            environment=environment,
            provider=self._profile.provider_id,
            model=model or self.model,
            instructions=instructions,
        )
        try:
            await server.add_environment(environment.id, self._bridge.url, token)
            opened = await setup.open(server, thread_id, tools)
        except BaseException:
            self._revoke(token)
            raise
        thread = Thread(opened.id, environment, token, opened.model, instructions, opened.rollout)
        self._open_threads[thread] = workspace.sandbox.hooks
        return thread

    def revoke(self, thread: Thread) -> None:
        """Cut a thread off from its sandbox. Otherwise Codex would restart a closed one at once."""
        self._revoke(thread.token)
        self._open_threads.pop(thread, None)

    def _tell(self, thread_id: str, text: str) -> None:
        for thread, hooks in self._open_threads.items():
            if thread.id == thread_id:
                hooks.tell(text)

    def _revoke(self, token: str) -> None:
        self._bridge.revoke(token)
        if self._mcp_proxy:
            self._mcp_proxy.revoke(token)

    def _with_own_paths(self, protected: Protected, servers: Sequence[Server]) -> Protected:
        """Add the files that the login, the profile, the hooks and the MCP servers rely on."""
        profile = self._profile
        secret = [*profile.files, *(file for server in servers for file in server.secret_files)]
        if self.account.auth_file:
            secret.append(self.account.auth_file)
        if credential_file := profile.provider.get("credential_file"):
            secret.append(Path(credential_file))
        if profile.cloud:
            secret.append(Path.home() / profile.cloud.folder)
        trusted = [*profile.catalog, *(file for server in servers for file in server.files)]
        for (table, *_), words in profile.helpers.items():
            trusted += files_named(words, Path(profile.provider[table].get("cwd", self._home.path)))
        if self._hooks:
            trusted += self._hooks.programs(self._hooks.workspace)
        return protected.adding(secret=secret, trusted=trusted)

    async def _start(self, stack: AsyncExitStack) -> AppServer:
        """Start the app-server strictly, or it would run on its defaults after a mistake.

        That also makes it stop at a setting that it does not know, so we leave that out and retry.
        """
        argv = [str(self._binary.path), "app-server"]
        env, cwd = self._home.environment(), self._home.path
        if self._mcp_proxy:
            env = self._mcp_proxy.bypassing_http_proxy(env)
        flags = ["--strict-config"]
        while True:
            try:
                launch = app_server.launch([*argv, *flags], env=env, cwd=cwd, **CLIENT)
                return await stack.enter_async_context(launch)
            except Gone as error:
                if not (flags and (unknown := _UNKNOWN.search(str(error)))):
                    raise
                if f"{machine_config.FOLDER}/" in str(error):
                    await _check_config(argv, env, cwd)  # That file is not ours to trim.
                    flags = []
                elif not self._home.leave_out(unknown[1]):
                    raise

    async def _log_in_and_prove(self, server: AppServer) -> None:
        async def trust(hooks: Hooks) -> None:
            self._trusted_hooks = await hooks.trust(server, self._home.hooks_file)

        if self.account.api_key:
            # The login goes first: it makes Codex refuse any command that it is setting up.
            await server.log_in(self.account.api_key)
        await self._follow_organisation(server)
        with ungrouped():
            async with anyio.create_task_group() as checks:
                checks.start_soon(prove_no_local_environment, server)
                checks.start_soon(self._prove_sandbox)
                if self._hooks:
                    checks.start_soon(trust, self._hooks)

    async def _follow_organisation(self, server: AppServer) -> None:
        self._overrides = await organisation.overrides(server, self._home.fixed)

    async def _prove_sandbox(self) -> None:
        """Try a sandbox under a scope's real rules, but with an empty folder for a project."""
        usual = self.workspaces.usual
        await usual.policy.try_overlays()
        with writing(self._state), tempfile.TemporaryDirectory(dir=self.workspaces.temp) as draft:
            home, temp, files = (Path(draft, name) for name in ("home", "temp", "files"))
            for folder in (home, temp, files / usual.project.selection.inner):
                folder.mkdir(parents=True)
            plan = usual.policy.plan(usual.policy.scope_mounts(home=home, temp=temp, copy=files))
            launcher = usual.policy.launcher
            self._greeting |= await prove_sandbox(launcher, plan, home, self._state / "canary")


def databases_in(home: Path) -> list[Path]:
    """List the databases of a Codex home. They keep a thread's text even after it is deleted."""
    return [*home.glob("*.sqlite")]


def _mcp_proxy_for(servers: Sequence[Server]) -> "McpProxy":
    """Load the MCP SDK, which is large, only for a peer that has servers."""
    from connector_codex.runtime.mcp.proxy import McpProxy

    return McpProxy(servers)


async def _check_config(argv: Sequence[str], env: dict[str, str], cwd: Path) -> None:
    """Have Codex load its settings, and fail on any mistake but an unknown name."""
    with anyio.move_on_after(_CHECK_TIMEOUT):
        command = [*argv, "--print-startup-config"]
        done = await anyio.run_process(command, env=env, cwd=cwd, stdin=DEVNULL, check=False)
        if done.returncode == 0:
            return
        with suppress(ValueError, LookupError):
            raise Gone(json.loads(done.stdout)["error"]["message"])
    raise Gone("it cannot load its settings")
