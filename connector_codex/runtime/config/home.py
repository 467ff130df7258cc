"""The private `CODEX_HOME`. The operator's own would bring in their tools and history."""

import os
import re
import shutil
from functools import reduce
from pathlib import Path

import structlog
import tomli_w

from connector_codex.app_server import Json
from connector_codex.errors import SetupError
from connector_codex.runtime.config.account import Account
from connector_codex.runtime.config.files import merge, without
from connector_codex.runtime.config.hooks import Hooks
from connector_codex.runtime.config.machine_config import ASK, FOLDER, MachineConfig
from connector_codex.runtime.config.profile import CLOUDS, Profile
from connector_codex.runtime.faults import BadProfile, writing
from connector_codex.state import write_whole
from connector_codex.system.paths import joined, search_path, within

log = structlog.get_logger()

UNLOAD_DELAY = 1
"""Seconds from `unsubscribe` until Codex frees the thread's memory and descriptors."""

_CONFIG: Json = {
    "allow_login_shell": False,
    "approvals_reviewer": "user",  # Another model would be paid to review each command.
    "check_for_update_on_startup": False,
    "include_permissions_instructions": False,  # They would have the model ask to escalate.
    "notify": [],  # It would run outside the sandbox, with a sender's text.
    "project_doc_max_bytes": 0,  # We read AGENTS.md ourselves, where no sender writes.
    "project_root_markers": [],
    "suppress_unstable_features_warning": True,
    "thread_unload_delay_secs": UNLOAD_DELAY,
    "web_search": "disabled",
    "agents": {"enabled": False},  # A sub-agent tool can read and drive other threads.
    "analytics": {"enabled": False},
    "feedback": {"enabled": False},
    "history": {"persistence": "none"},
    "shell_environment_policy": {"inherit": "all"},  # All of the sandbox's, which we choose.
    "skills": {"bundled": {"enabled": False}},  # They live here, out of the sandbox's reach.
    "tools": {"update_plan": {"enabled": True}},
    "features": {
        "apps": False,
        "default_mode_request_user_input": True,
        "goals": False,  # They start turns that nobody asked for.
        "image_generation": False,  # It saves its images here, where no sender can get them.
        "memories": False,
        "multi_agent_v2": False,
        "plugins": False,
        "shell_snapshot": False,
        "unbounded_connection_retries": False,  # A provider that is down must fail the turn.
    },
}

_NO_LOCAL_ENVIRONMENT = {"default": "none", "include_local": False}
"""This makes a mistake fail closed: a thread with no sandbox has nowhere to run commands."""

_LOCALE = ("LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "TZ", "USER")


class PrivateHome:
    def __init__(self, path: Path, profile: Profile, account: Account, hooks: Hooks | None) -> None:
        self.path = path
        self.hooks_file = path / "hooks.json"
        self._profile = profile
        self.account = account
        self._hooks = hooks
        self._machine: MachineConfig | None = None
        self.unknown: list[str] = []
        """The profile's settings that this Codex does not know."""

    @property
    def was_written_by_0_1_0(self) -> bool:
        return self.path.exists() and not (self.path / "environments.toml").exists()

    @property
    def fixed(self) -> Json:
        """The settings that are ours to choose, whatever the operator's are."""
        ours = {
            "cli_auth_credentials_store": "file" if self.account.auth_file else "ephemeral",
            "features": {"hooks": self._hooks is not None},
        }
        return merge(_CONFIG, ours)

    def write(self) -> None:
        """Bring the folder into line with this run's settings, keeping Codex's own files."""
        with writing(self.path):
            (self.path / "bin").mkdir(parents=True, exist_ok=True)
            (self.path / "temp").mkdir(exist_ok=True)
            self._write_config()
            write_whole(self.path / "environments.toml", tomli_w.dumps(_NO_LOCAL_ENVIRONMENT))
            _link(self.path / "auth.json", self.account.auth_file)
            # Codex runs git a dozen times a turn, unsandboxed, only to label its requests.
            _link(self.path / "bin/git", Path(shutil.which("false", path=os.defpath) or "false"))
            for cloud in CLOUDS.values():
                in_use = cloud is self._profile.cloud
                _link(self.path / cloud.folder, Path.home() / cloud.folder if in_use else None)
            if self._hooks:
                self.hooks_file.write_text(self._hooks.for_codex())
            else:
                self.hooks_file.unlink(missing_ok=True)

    def follow_machine_config(self) -> None:
        """Catch up with /etc/codex, which Codex reads again for every thread."""
        if MachineConfig.read() != self._machine:
            with writing(self.path):
                self._write_config()

    def leave_out(self, setting: str) -> bool:
        """Drop a setting that Codex does not know. Return False if it is not the profile's."""
        if (
            setting in self.unknown
            or without(self._profile.config, setting) == self._profile.config
        ):
            return False
        log.warning("profile.unknown_setting", setting=setting)
        self.unknown.append(setting)
        with writing(self.path):
            self._write_config()
        return True

    def environment(self) -> dict[str, str]:
        """The app-server's whole environment. Commands get none of it."""
        environment = {name: os.environ[name] for name in _LOCALE if name in os.environ}
        environment |= self._profile.passed_on
        if within(self.path, [Path("/tmp").resolve()]):
            # Codex will not keep its helper programs beneath its temporary folder.
            environment["TMPDIR"] = str(self.path / "temp")
        return environment | {
            "CODEX_HOME": str(self.path),
            "HOME": str(self.path),  # A `$name` in a message would load a skill from the real one.
            "PATH": joined([self.path / "bin", *search_path()]),
        }

    def explain(self, complaint: str) -> SetupError:
        """Why Codex did not start, in terms of the operator's settings and not of our copy."""
        if "cloud config bundle" in complaint:
            return SetupError(
                "Codex could not get your organisation's settings from ChatGPT, and does not start "
                f"without them: {complaint}",
                "Try again when ChatGPT can be reached. If it can, log in again.",
            )
        if found := re.search(rf"{FOLDER}/[\w.]+:.*", complaint):
            reason = re.sub(r'string ".*"', "text", found[0])
            return BadProfile(f"Codex cannot use {reason}", ASK)
        if found := re.search(r"config\.toml:(\d+):\d+: (.*)", complaint):
            lines = (self.path / "config.toml").read_text(encoding="utf-8").split("\n")
            reason = re.sub(r'string ".*"', "text", found[2])  # It may be a token.
            return self._profile.refusal(_last_setting(lines[: int(found[1])]), reason)
        if found := re.search(r"Model provider .* not found", complaint):
            return self._profile.refusal("model_provider", found[0])
        return SetupError(f"Codex did not start: {complaint}", f"Check {self._profile.origin}.")

    def _write_config(self) -> None:
        machine = MachineConfig.read()
        fixed = merge(machine.switched_off(), self.fixed)
        machine.check(fixed)
        config = merge(reduce(without, self.unknown, self._provider_config()), fixed)
        write_whole(self.path / "config.toml", tomli_w.dumps(config).encode())
        self._machine = machine

    def _provider_config(self) -> Json:
        """The profile's settings, with its credential helpers given the real HOME and PATH."""
        profile, config = self._profile, self._profile.config
        surroundings = [f"HOME={Path.home()}", f"PATH={joined(search_path())}"]
        for place, words in profile.helpers.items():
            change: Json = {"command": "/usr/bin/env", "args": [*surroundings, *words]}
            for key in reversed(("model_providers", profile.provider_id, *place)):
                change = {key: change}
            config = merge(config, change)
        return config


def _last_setting(lines: list[str]) -> str:
    """The dotted name of the table or key that these lines, as `tomli_w` writes them, end in."""
    table: list[str] = []
    key: list[str] = []
    for line in lines:
        if line.startswith("["):
            table, key = [line.strip("[]")], []
        elif " = " in line and not line.startswith(" "):
            key = [line.partition(" = ")[0]]
    return ".".join(table + key)


def _link(path: Path, target: Path | None) -> None:
    path.unlink(missing_ok=True)
    if target:
        path.parent.mkdir(exist_ok=True)
        path.symlink_to(target)
