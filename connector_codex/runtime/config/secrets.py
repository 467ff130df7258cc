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
_USER_INFO = re.compile(r"(?:^|://)([^/\s]+)@")
_QUERY_VALUE = re.compile(r"[?&][^=&]+=([^&#]+)")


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
    found = [value for name, value in named if is_secret_name(name) or _OPAQUE.fullmatch(value)]
    found += [part for _, value in named if "://" in value for part in _in_url(value)]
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


def _in_url(url: str) -> Iterator[str]:
    for user_info in _USER_INFO.findall(url):
        user, _, password = user_info.partition(":")
        yield from (user_info, password or user, unquote(password or user))
        yield base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()
    for value in _QUERY_VALUE.findall(url):
        yield from (value, unquote(value))


def _spellings(values: Iterable[object]) -> set[str]:
    """Give each value with and without its scheme, since `Bearer abc` may be quoted as `abc`."""
    whole = {value.strip() for value in values if isinstance(value, str)}
    bare = {re.sub(r"(?i)^(bearer|basic|token) +", "", value) for value in whole}
    return {value for value in whole | bare if len(value) >= SHORTEST}
