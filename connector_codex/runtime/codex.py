"""The operator's Codex, set up so that strangers can be allowed to talk to it."""

import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import anyio

from connector_codex import app_server
from connector_codex.app_server import AppServer, Finished, Gone, Json, Refused
from connector_codex.errors import first_of
from connector_codex.runtime import git, placeholders, scratch
from connector_codex.runtime.canary import prove_sandbox
from connector_codex.runtime.config.account import Account, find_account
from connector_codex.runtime.config.binary import Binary, find_binary
from connector_codex.runtime.config.home import PrivateHome
from connector_codex.runtime.config.hooks import Hooks, files_named
from connector_codex.runtime.config.profile import Profile, read_profile
from connector_codex.runtime.faults import Fault, writing
from connector_codex.runtime.folders import Folders, check_folders
from connector_codex.runtime.paths import real, within
from connector_codex.runtime.sandbox import Confinement, Sandbox
from connector_codex.runtime.threads import Thread, ThreadSetup, full_instructions
from connector_codex.settings import Approvals, CodexSettings

CLIENT = {"name": "cotal-codex", "version": "1"}

_APPROVAL_POLICIES = {Approvals.NEVER: "never", Approvals.ASK: "on-request"}


class Codex:
    """`scope`, wherever it appears, is a name that is safe in a path and in a git branch."""

    def __init__(
        self, settings: CodexSettings, binary: Binary, profile: Profile, account: Account
    ) -> None:
        self.account = account
        self.model = profile.model
        self._settings = settings
        self._binary = binary
        self._profile = profile
        self._state = real(settings.state_dir)
        self._hooks = (
            Hooks.read(settings.hooks, real(settings.workspace)) if settings.hooks else None
        )
        self._trusted_hooks: Json = {}
        self._has_run = False
        self._sweeper = placeholders.Sweeper()
        self._home = PrivateHome(self._state / "codex", binary, profile, account, self._hooks)
        self._sandbox = Sandbox(
            settings,
            binary,
            secrets=[account.auth_file] if account.auth_file else [],
            trusted=[*profile.catalog, *files_named(profile.token_command, self._home.path)],
        )
        with writing(self._state):
            self._state.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folders = Folders(settings, self._sandbox, self._hooks)
        self._home.write()

    @classmethod
    def prepare(cls, settings: CodexSettings) -> "Codex":
        """Check the settings and write the private home. Raises `SetupError`, or `LoggedOut`."""
        binary = find_binary(settings.codex_bin)
        profile = read_profile(settings)
        check_folders(settings)
        return cls(settings, binary, profile, find_account(settings, profile))

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[AppServer]:
        """Run an app-server that is logged in, trusts our hooks, and has proved its sandbox."""
        if self._has_run and self.has_new_login():
            self.account = self._home.account = find_account(self._settings, self._profile)
            self._home.write()
        async with AsyncExitStack() as stack:
            self._sweeper = stack.enter_context(placeholders.Sweeper())
            self._reserve(self._folders.usual)
            try:
                server = await stack.enter_async_context(self._start())
                await self._get_ready(server)
            except (Gone, Refused) as error:
                if self._has_run:
                    raise
                raise self._home.explain(str(error)) from error
            self._has_run = True
            self._home.quieten_log()
            yield server

    def has_new_login(self) -> bool:
        """Whether someone has logged in since the last launch. Only another launch takes it up."""
        try:
            return find_account(self._settings, self._profile) != self.account
        except Fault:
            return False

    async def open_thread(
        self,
        server: AppServer,
        scope: str,
        *,
        thread_id: str | None,
        cwd: Path | None,
        instructions: str,
        tools: Sequence[Json],
        model: str | None = None,
    ) -> Thread:
        """Start the scope's thread, or resume `thread_id`, which was last in the folder `cwd`."""
        if self._folders.isolated:
            await self._folders.provide_checkout(scope)
        confinement = self._folders.confinement(scope, cwd)
        self._reserve(confinement)
        own = self._folders.scratch(scope, confinement)
        setup = ThreadSetup(
            confinement=confinement,
            scratch=own,
            environment=self._sandbox.environment(own),
            approval_policy=_APPROVAL_POLICIES[self._settings.approvals],
            hooks=self._trusted_hooks,
            provider=self._profile.provider_id,
            model=model or self.model,
            instructions=full_instructions(
                instructions, self._settings.workspace_mode, confinement
            ),
        )
        return await setup.open(server, thread_id, tools)

    def guard(self, thread: Thread) -> None:
        """Before each turn: a `git clean` may have taken the placeholders since the last."""
        self._reserve(thread.confinement)

    async def diff(self, server: AppServer, scope: str, cwd: Path | None) -> str:
        """The uncommitted changes in the scope's folder, as a message."""
        if self._folders.isolated and not self._folders.checkout(scope).root.exists():
            return git.NO_CHANGES
        confinement = self._folders.confinement(scope, cwd)
        own = self._folders.scratch(scope, confinement)
        return await git.show_changes(partial(self._run, server, confinement, own))

    async def commit(self, server: AppServer, scope: str, message: str | None) -> str:
        """Put the scope's work on its branch in the operator's repository, and say so."""
        if not self._folders.isolated:
            raise Fault(
                "Only a conversation with a checkout of its own can commit",
                "The operator can give it one with --workspace-mode isolated.",
            )
        checkout = self._folders.checkout(scope)
        if not checkout.root.exists():
            return git.NOTHING_TO_COMMIT
        usual = self._folders.confinement(scope, None)
        # If Codex dies, its command can still be writing there as we clear up.
        with (
            writing(checkout.root),
            tempfile.TemporaryDirectory(dir=checkout.root, ignore_cleanup_errors=True) as private,
        ):
            outbox = Path(private, "outbox")
            scratch.create(outbox, usual.git_files)
            run = partial(self._run, server, usual.for_committing(), outbox)
            return await checkout.commit(run, message or "", outbox)

    def discard(self, scope: str) -> None:
        """Drop what a forgotten scope left behind. Its checkout stays."""
        self._folders.discard(scope)

    def _reserve(self, confinement: Confinement) -> None:
        # Checkouts are many, and ours: their placeholders can stay.
        if not within(confinement.folder, [self._state]):
            self._sweeper.look_after(confinement.folder, confinement.rules)
        placeholders.hold(confinement.folder, confinement.rules)

    def _start(self) -> AbstractAsyncContextManager[AppServer]:
        argv = [str(self._binary.path), "app-server", "--strict-config"]
        return app_server.launch(argv, env=self._home.environment(), cwd=self._home.path, **CLIENT)

    async def _get_ready(self, server: AppServer) -> None:
        async def trust(hooks: Hooks) -> None:
            self._trusted_hooks = await hooks.trust(server, self._home.hooks_file)

        if self.account.api_key:
            # First and alone: a login makes Codex refuse the commands that it is setting up.
            await server.log_in(self.account.api_key)
        usual = self._folders.usual
        run = partial(self._run, server, usual, self._folders.scratch("~canary", usual))
        try:
            async with anyio.create_task_group() as checks:
                checks.start_soon(prove_sandbox, run, self._state / "canary")
                if self._hooks:
                    checks.start_soon(trust, self._hooks)
        except ExceptionGroup as failures:
            raise first_of(failures) from None

    async def _run(
        self, server: AppServer, confinement: Confinement, own: Path, command: list[str]
    ) -> Finished:
        environment = self._sandbox.environment(own)
        with self._home.named(confinement.profile(own)) as profile:
            return await server.execute(
                command, cwd=confinement.folder, profile=profile, env=environment
            )
