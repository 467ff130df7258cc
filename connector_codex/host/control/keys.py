"""What a client of the control socket shows, to prove that it can read the state folder.

The socket's mode is not enough: on macOS, a command that may use the network may connect to it.
"""

from dataclasses import dataclass
from typing import Self
from uuid import UUID

from connector_codex.host.request import IdSigner, ScopeId
from connector_codex.state import StateFolder


@dataclass(frozen=True)
class ControlKeys:
    """The keys to the control socket, derived from the secret in the state folder."""

    _signer: IdSigner

    @classmethod
    def of(cls, folder: StateFolder) -> Self:
        return cls(IdSigner(folder.identity().secret))

    @property
    def authorization(self) -> str:
        return f"Bearer {self._signer.sign('control')}"

    def thread_of(self, scope: ScopeId) -> str:
        """Return the thread id that `attach` resumes.

        It is the key too: the TUI sends no header.
        """
        return str(UUID(self._signer.sign("attach", str(scope)), version=4))
