"""Classifies a failed turn: give up, try again, repair the thread, or wait for the account.

Codex reports an error code, sometimes an HTTP status, and the provider's words. `classify` goes by
them in that order, and returns a `Fault` that is worded for the sender.

A repair can cost a thread its history, so only the provider's own refusal starts one. Codex gives
its own errors the same code as a refusal, `other`. Such an error counts as the provider's only if
it holds a response's body, or words that providers are known to use.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto

from connector_codex.app_server import TurnError


class Severity(Enum):
    """Whether a fault may pass by itself, will recur, or lasts until the account works again."""

    PASSING = auto()
    PERMANENT = auto()
    ACCOUNT = auto()


class ThreadRejection(Enum):
    """Why the provider rejects a thread. Each later turn repeats the thread, so would fail too."""

    FULL = auto()
    """Codex knows that the window has overflowed, and will compact before the next turn."""
    TOO_LONG = auto()
    """The window has overflowed, but the provider said so in words that Codex does not know."""
    CONTENT = auto()
    IMAGE = auto()
    REASONING = auto()
    """The thread holds reasoning that was encrypted for another account."""
    MODEL = auto()
    """The model is unknown. After a change of model, Codex may still call on the one before."""
    UNEXPLAINED = auto()
    CRASH = auto()
    """HTTP 500. Some servers say no more of an input that they cannot handle."""


@dataclass(frozen=True)
class Fault:
    """A failure, with what to tell the sender and what to show in presence."""

    severity: Severity
    cause: str
    """The wording for the sender. It is never the provider's, which can quote a key."""
    condition: str = "failed"
    """Cotal's presence code for it."""
    rejection: ThreadRejection | None = None


def _refusal(what: str, rejection: ThreadRejection | None, condition: str = "request") -> Fault:
    return Fault(Severity.PERMANENT, f"the model provider {what}", condition, rejection)


def _trouble(what: str, condition: str, rejection: ThreadRejection | None = None) -> Fault:
    return Fault(Severity.PASSING, f"the model provider {what}", condition, rejection)


USAGE_LIMIT = Fault(Severity.ACCOUNT, "this peer's account has reached its usage limit", "billing")
_UNPAID = Fault(Severity.ACCOUNT, "this peer's account has reached its spending limit", "billing")
_LOGIN = Fault(Severity.ACCOUNT, "the model provider refused this peer's login", "auth")
_NO_LOOK_UP = Fault(Severity.ACCOUNT, "ChatGPT cannot look up this peer's account", "server")

_FULL = _refusal("found it too long for the model", ThreadRejection.FULL, "context")
_TOO_LONG = _refusal("found it too long for the model", ThreadRejection.TOO_LONG, "context")
_FLAGGED = _refusal("refused it under its content policy", ThreadRejection.CONTENT)
_FORBIDDEN = _refusal("forbade the request", ThreadRejection.CONTENT)
_IMAGE = _refusal("refused an image", ThreadRejection.IMAGE)
_LARGE_IMAGE = _refusal("found the request too large with its images", ThreadRejection.IMAGE)
_SCHEMA = _refusal(
    "refused the output schema. Each object in it must list all its properties as required, and "
    "set additionalProperties to false",
    None,
)
_REASONING = _refusal("refused the model's earlier reasoning", ThreadRejection.REASONING)
_NO_MODEL = _refusal("does not offer the model", ThreadRejection.MODEL, "model")
_NOT_FOUND = _refusal("does not know the model or the address", ThreadRejection.MODEL, "model")
_REFUSED = _refusal("refused the request", ThreadRejection.UNEXPLAINED)
_OVER_BUDGET = Fault(Severity.PERMANENT, "this conversation has used up its budget", "request")
_DENIED = Fault(Severity.PERMANENT, "too many of the model's actions were denied", "request")

_RATE_LIMIT = _trouble("is limiting this peer's rate of requests", "rate_limit")
_OVERLOADED = _trouble("is overloaded", "overloaded")
_CRASHED = _trouble("had an internal error", "server", ThreadRejection.CRASH)
_UNREACHABLE = _trouble("is failing or cannot be reached", "server")
_IN_CODEX = Fault(Severity.PASSING, "the turn failed, for a reason that the operator's log shows")

_BY_CODE = {
    "unauthorized": _LOGIN,
    "usageLimitExceeded": USAGE_LIMIT,
    "apiKeySpendLimitExceeded": _UNPAID,
    "organizationSpendLimitExceeded": _UNPAID,
    "projectSpendLimitExceeded": _UNPAID,
    "contextWindowExceeded": _FULL,
    "bioPolicy": _FLAGGED,
    "cyberPolicy": _FLAGGED,
    "inferenceHookDenied": _FLAGGED,
    "misalignmentPolicyViolation": _FLAGGED,
    "modelNotFound": _NO_MODEL,
    "sessionBudgetExceeded": _OVER_BUDGET,
    "tooManyDenials": _DENIED,
    "rateLimitExceeded": _RATE_LIMIT,
    "flexUnavailable": _OVERLOADED,
    "policyCapacityUnavailable": _OVERLOADED,
    "serverOverloaded": _OVERLOADED,
    "internalServerError": _CRASHED,
}
_BY_STATUS = {401: _LOGIN, 402: _UNPAID, 408: _UNREACHABLE, 413: _TOO_LONG, 429: _RATE_LIMIT}
_BY_WORDS = {
    "invalid_api_key|api.key.not.valid": _LOGIN,
    "insufficient_quota|billing_hard_limit|credit balance is too low": _UNPAID,
    "invalid_json_schema|schema for response_format": _SCHEMA,
    "rate.limit": _RATE_LIMIT,
    "encrypted.content|item with id .rs_|thinking.{0,40}signature": _REASONING,
    "content.?(filter|policy|management)|usage polic|invalid.prompt|flagged|moderation": _FLAGGED,
    "image|multimodal": _IMAGE,
    "context.(length|size|window)|too.(long|large)|too many tokens|maximum.{0,30}tokens": _TOO_LONG,
    "model.{0,80}(not.found|does not exist|not supported|retired|deprecated|decommis)": _NO_MODEL,
}
"""Codex files most refusals under "other", so only the provider's words tell them apart."""
_BROKEN_OFF = re.compile(r"stream (disconnected|closed)|timed out|error sending request", re.I)
_RESPONSE_BODY = re.compile(r'\{\s*"|<html', re.I)
_ACCOUNT_LOOK_UP = re.compile(r"workspace (routing|backend)|routing discovery|ChatGPT auth")
"""With a ChatGPT login, Codex looks the account up before it sends the model anything."""
_LOGIN_IS_WRONG = re.compile("unauthorized|selected workspace missing|requires a ChatGPT account")


def classify(error: TurnError | None, *, saw_an_image: bool = False) -> Fault:
    """Return what a turn's error means. None stands for a turn that ended early without one."""
    if error is None:
        return Fault(Severity.PASSING, "Codex ended the turn without finishing it")
    status = error.http_status or 0
    # An image outweighs any text, so shortening the text would not help.
    if status == 413 and saw_an_image:
        return _LARGE_IMAGE
    if fault := _BY_CODE.get(error.code) or _BY_STATUS.get(status):
        return fault
    is_a_refusal = 400 <= status < 500 or error.code in ("other", "badRequest")
    if not is_a_refusal:
        return _UNREACHABLE
    message = re.sub(r"\w{1,10}://\S+", "", error.message[:2000])
    is_the_providers = status or error.code == "badRequest" or _RESPONSE_BODY.search(message)
    if not is_the_providers and _ACCOUNT_LOOK_UP.search(message):
        return _LOGIN if _LOGIN_IS_WRONG.search(message) else _NO_LOOK_UP
    for words, fault in _BY_WORDS.items():
        if re.search(words, message, re.IGNORECASE):
            return fault
    if _BROKEN_OFF.search(message):
        return _UNREACHABLE
    if not is_the_providers:
        return _IN_CODEX
    return {403: _FORBIDDEN, 404: _NOT_FOUND}.get(status, _REFUSED)
