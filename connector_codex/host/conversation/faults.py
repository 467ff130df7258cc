"""What a failed turn means for its requests: give up, try again, or wait for the account."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from connector_codex.app_server import TurnError


class Severity(Enum):
    PASSING = auto()
    PERMANENT = auto()
    ACCOUNT = auto()


@dataclass(frozen=True)
class Fault:
    severity: Severity
    cause: str
    """For the sender."""
    condition: str = "failed"
    """Cotal's presence code for it."""


_LOGIN = Fault(Severity.ACCOUNT, "the model provider refused this peer's login", "auth")
USAGE_LIMIT = Fault(Severity.ACCOUNT, "this peer's account has reached its usage limit", "billing")

_CONDITIONS = {
    "contextWindowExceeded": "context",  # Passing: Codex compacts before the next turn.
    "httpConnectionFailed": "server",
    "internalServerError": "server",
    "rateLimitExceeded": "rate_limit",
    "responseTooManyFailedAttempts": "rate_limit",
    "serverOverloaded": "overloaded",
}


def classify(error: TurnError | None) -> Fault:
    if error is None:
        return Fault(Severity.PASSING, "Codex ended the turn without finishing it")
    # A provider's address is the operator's business, and may hold a key.
    cause = re.sub(r"(,? url: )?\w+://[^\s)]+", "", error.message).strip()[:500]
    if error.http_status == 401 or error.code == "unauthorized":
        return _LOGIN
    if error.code == "usageLimitExceeded":
        return USAGE_LIMIT
    if error.code == "modelNotFound":
        return Fault(Severity.PERMANENT, cause, "model")
    if error.code in _CONDITIONS:
        return Fault(Severity.PASSING, cause, _CONDITIONS[error.code])
    # Codex files an HTTP 400 under "other", so only the provider's own words give it away.
    if error.code in ("badRequest", "cyberPolicy") or "invalid_request_error" in error.message:
        return Fault(Severity.PERMANENT, cause, "request")
    return Fault(Severity.PASSING, cause)
