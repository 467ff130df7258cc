"""The checks of a start, each reported by itself. No model is asked anything."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from connector_codex.errors import SetupError
from connector_codex.runtime.codex import Codex
from connector_codex.runtime.config.account import Account, find_account
from connector_codex.runtime.config.binary import NEWEST_TESTED, Binary, dotted, find_binary
from connector_codex.runtime.config.profile import Profile, read_profile
from connector_codex.runtime.faults import BadProfile, writing
from connector_codex.runtime.paths import real
from connector_codex.runtime.workspace.guard import undo_a_crash
from connector_codex.runtime.workspace.site import check_folders
from connector_codex.settings import CodexSettings


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    remedy: str | None = None


async def diagnose(settings: CodexSettings) -> list[Check]:
    """A check that cannot run until another passes is left out."""
    checks: list[Check] = []

    @contextmanager
    def checking(name: str) -> Iterator[None]:
        try:
            yield
        except SetupError as fault:
            # Some settings are found wanting only when Codex starts, for another check.
            name = "profile" if isinstance(fault, BadProfile) else name
            checks.append(Check(name, False, fault.cause, fault.remedy))

    undo_a_crash(real(settings.state_dir))
    binary, usable = None, False
    profile, account = Profile({}), Account("none")
    with checking("codex"):
        binary = find_binary(settings.codex_bin)
        checks += [Check("codex", True, str(binary.path)), _version(binary)]
    with checking("login"):
        profile = read_profile(settings)
        account = find_account(settings, profile)
        checks.append(Check("login", True, account.description))
    with checking("workspace"):
        check_folders(settings)
        checks.append(Check("workspace", True, f"{settings.workspace} ({settings.workspace_mode})"))
        usable = True
    if not (binary and usable):
        return checks
    with checking("sandbox"):
        await _trial_run(replace(settings, hooks=None), binary, profile, account)
        checks.append(
            Check(
                "sandbox", True, "Codex runs commands only there, out of reach of the state folder"
            )
        )
    if settings.hooks and checks[-1].ok:
        with checking("hooks"):
            await _trial_run(settings, binary, profile, account)
            checks.append(Check("hooks", True, f"Codex lists every hook in {settings.hooks}"))
    return checks


def _version(binary: Binary) -> Check:
    note = f" (newer than {dotted(NEWEST_TESTED)}, the newest tested)"
    return Check("version", True, dotted(binary.version) + note * (binary.version > NEWEST_TESTED))


async def _trial_run(
    settings: CodexSettings, binary: Binary, profile: Profile, account: Account
) -> None:
    """Start Codex in a state folder of its own, since a peer may be running in the real one."""
    inside = settings.state_dir if os.access(settings.state_dir, os.W_OK) else None
    with (
        writing(settings.state_dir),
        tempfile.TemporaryDirectory(
            prefix="trial-", dir=inside, ignore_cleanup_errors=True
        ) as state,
    ):
        secrets = (*settings.secrets, settings.state_dir)
        trial = replace(settings, state_dir=Path(state), secrets=secrets)
        async with Codex(trial, binary, profile, account).launch():
            pass
