"""The secret values among the settings of an account, a provider or a server."""

import base64
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from connector_codex.app_server import Json
from connector_codex.runtime.config.account import KEY_VARIABLES
from connector_codex.runtime.config.files import leaves, table
from connector_codex.runtime.config.profile import Profile

SHORTEST = 4
"""The fewest characters in a secret. Hiding `1` would garble every text and protect nothing."""
SHORTEST_IN_PROSE = 8
"""In prose, a shorter value than this, such as a header's `true`, may be an ordinary word."""
HIDDEN = "[hidden]"

_SECRET_NAME = re.compile(
    r"key|token|secret|passw|credential|cookie|auth(?!_mode)|_pat$|_pass$", re.I
)
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=]{20,}")
_GENERATED = re.compile(r"(?=.*\d)[^\s@]{20,}")
"""Looser than `_OPAQUE`, for a value whose name could be either a secret's or a setting's."""
_USER_INFO = re.compile(r"(?:^|://)([^/\s]+)@")
_QUERY = re.compile(r"[?&]([^=&]+)=([^&#]+)")
_LOOKS_SECRET = re.compile(
    r"(project|space|issue|board|team|partition|sort)[_-]?keys?"
    r"|key(word|space|board|cloak)|tokenizer|author(?!iz)"
    r"|(key|token|auth)[_-]?(mode|type|method|provider|scopes?|user(name)?|email|prefix|limit)$"
    r"|(max|min)[a-z_-]*tokens|(key|token|auth)[a-z_-]*(enabled|disabled|required|timeout|ttl)$",
    re.I,
)
"""The parts of ordinary names, such as JIRA_PROJECT_KEY, that `_SECRET_NAME` would match."""
_NAMES_A_PLACE = re.compile(r"[_-](url|uri|endpoint|host|domain|issuer|file|path|dir)$", re.I)
_PLACE = re.compile(r"(https?://|~?/)?[a-z][a-z0-9.:-]*(/[A-Za-z_.-]{0,19}\d{0,2})*")
"""An address or a path of plain words. A webhook's address, which is a secret, does not fit."""
_IDENTIFIER = re.compile(
    r"(project|workspace|org|organization|account|tenant|team|database|page|base|zone|repo)"
    r"[_-]?(id|ref)$",
    re.I,
)
"""The names of values that say where a server works. They can look as random as a key."""
_PLAIN_PARAMETERS = {
    *("features", "tools", "toolsets", "mode", "transport", "format", "version", "region"),
    *("project", "workspace", "org", "team", "database", "schema", "sslmode"),
}
"""The parts of a URL's query that are known to be settings. Any other may be a password."""


def of_profile(profile: Profile) -> set[str]:
    provider, environment = profile.provider, profile.environment
    variables = profile.dotenv | profile.passed_on
    found = [
        *(environment.get(name) for name in (*KEY_VARIABLES, *profile.variables)),
        provider.get("experimental_bearer_token"),
        *table(provider, "http_headers").values(),
        *table(provider, "query_params").values(),
        *_named_like_secrets(variables),
    ]
    urls = [value for name, value in leaves(profile.config).items() if name.endswith("_url")]
    urls += [v for name, v in variables.items() if "://" in v or name.upper().endswith("_PROXY")]
    return _spellings([*found, *(part for url in urls for part in _in_url(str(url)))])


def of_login(path: Path) -> set[str]:
    with suppress(OSError, ValueError):
        if isinstance(login := json.loads(path.read_bytes()), dict):
            return _spellings(_named_like_secrets(leaves(login)))
    return set()


def of_named_values(named: Collection[tuple[str, str]]) -> set[str]:
    """Pick out the values that are named or shaped like a secret, from mostly harmless ones."""
    found = [value for name, value in named if _is_secret(name, value)]
    for url in (value for _, value in named if "://" in value):
        found += _in_user_info(url)
        for name, value in _QUERY.findall(url):
            is_plain = _IDENTIFIER.search(name) or name in _PLAIN_PARAMETERS
            if _is_secret(name, value) or not is_plain:
                found += value, unquote(value)
    return {value for value in _spellings(found) if len(value) >= SHORTEST_IN_PROSE}


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def hidden(text: str, secrets: Collection[str]) -> str:
    """Replace each secret in the text with a mark."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def _named_like_secrets(values: Json) -> Iterator[object]:
    return (value for name, value in values.items() if is_secret_name(name))


def _is_secret(name: str, value: str) -> bool:
    """Judge a value by its name, and where that says nothing, by its shape."""
    if _NAMES_A_PLACE.search(name) and _PLACE.fullmatch(value) and re.search("[./]", value):
        return False
    if is_secret_name(_LOOKS_SECRET.sub("", name)):
        return True
    if is_secret_name(name):
        return bool(_GENERATED.fullmatch(value))
    return bool(_OPAQUE.fullmatch(value)) and not _IDENTIFIER.search(name)


def _in_url(url: str) -> Iterator[str]:
    yield from _in_user_info(url)
    for _, value in _QUERY.findall(url):
        yield from (value, unquote(value))


def _in_user_info(url: str) -> Iterator[str]:
    for user_info in _USER_INFO.findall(url):
        user, _, password = user_info.partition(":")
        yield from (user_info, password or user, unquote(password or user))
        yield base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()


def _spellings(values: Iterable[object]) -> set[str]:
    """Give each value with and without its scheme, since `Bearer abc` may be quoted as `abc`."""
    whole = {value.strip() for value in values if isinstance(value, str)}
    bare = {re.sub(r"(?i)^(bearer|basic|token) +", "", value) for value in whole}
    return {value for value in whole | bare if len(value) >= SHORTEST}
