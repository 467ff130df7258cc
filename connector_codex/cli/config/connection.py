"""Choosing the mesh to connect to, and the credentials to use.

Flags, links, variables, launch material and the config file each state part of that. For every
field the strongest source that states it wins.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import mesh
from connector_codex.cli.config import variables
from connector_codex.cli.config.flags import MeshFlags
from connector_codex.cli.config.sources import Sources
from connector_codex.cli.config.values import split
from connector_codex.errors import SetupError
from mesh import Access, Auth, Creds, Grants, Link, Token, UserAuth

DEFAULT_SERVER = "nats://127.0.0.1:4222"
DEFAULT_SPACE = "main"

_USER = ("COTAL_OWNER", "COTAL_ACTOR", "COTAL_SENTINEL_CREDS", "COTAL_BEARER_CMD")
_REPLACED_BY_MATERIAL = (
    "COTAL_SERVERS",
    "COTAL_LINK",
    "COTAL_CREDS",
    "COTAL_TOKEN",
    "COTAL_EVENTS_REQUIRED",
    "COTAL_CONTROL_TOKEN",
    *_USER,
)


@dataclass(frozen=True)
class PartialAccess:
    """What one source says of the mesh. It is true if the source says anything at all."""

    servers: tuple[str, ...] | None = None
    space: str | None = None
    auth: Auth | None = None
    tls: bool = False

    def __bool__(self) -> bool:
        return self != PartialAccess()

    def over(self, weaker: "PartialAccess") -> "PartialAccess":
        return PartialAccess(
            self.servers or weaker.servers,
            self.space or weaker.space,
            self.auth or weaker.auth,
            self.tls or weaker.tls,
        )


def stated(flags: Sources[MeshFlags]) -> PartialAccess:
    """Return all that the command line, the environment and the config file say."""
    from_file = _with_link(_single(flags.merged), link_in_file(flags))
    return stated_without_file(flags.typed).over(from_file)


def stated_without_file(typed: MeshFlags) -> PartialAccess:
    if typed.link is not None:
        # COTAL_LINK is left out whole, or its secret would go to the other link's server.
        return _with_link(_single(typed), typed.link).over(_from_environment())
    return _single(typed).over(_with_link(_from_environment(), variables.text("COTAL_LINK")))


def link_in_file(flags: Sources[MeshFlags]) -> str | None:
    """Return the config file's link, unless its secret would go to a server named elsewhere."""
    return None if stated_without_file(flags.typed).servers else flags.from_file.link


def access_for(given: PartialAccess) -> Access:
    """Fill the gaps from the credentials, then the official CLI's mesh, then the defaults."""
    if isinstance(given.auth, Creds) and not given.space:
        given = replace(given, space=Grants.read(given.auth.path).space)
    if not given.servers and (local := mesh.local_mesh()):
        given = given.over(PartialAccess(local.servers, local.space, tls=local.tls))
    return Access(
        servers=given.servers or (DEFAULT_SERVER,),
        space=given.space or DEFAULT_SPACE,
        auth=given.auth,
        tls=given.tls,
    )


def link_channels(text: str | None) -> tuple[str, ...] | None:
    return (Link.parse(text).channels or None) if text else None


def _single(flags: MeshFlags) -> PartialAccess:
    if flags.space == "":
        raise SetupError("The space is blank. Name one, such as main.")
    return PartialAccess(
        _servers(flags.server), flags.space, Creds(flags.creds) if flags.creds else None
    )


def _servers(text: str | None) -> tuple[str, ...] | None:
    if text is None:
        return None
    if not (servers := split(text)):
        raise SetupError("The server is blank. Name one, such as nats://127.0.0.1:4222.")
    return servers


def _with_link(single: PartialAccess, text: str | None) -> PartialAccess:
    if text is None:
        return single
    link = Link.parse(text).access
    if link.auth and isinstance(single.auth, Creds | UserAuth):
        raise SetupError("The link holds a secret, and credentials are given too. Drop one.")
    return single.over(PartialAccess(link.servers, link.space, link.auth, link.tls))


def _from_environment() -> PartialAccess:
    material = variables.path("COTAL_LAUNCH_MATERIAL")
    connection = _from_material(material) if material else _from_variables()
    return replace(
        connection, space=variables.text("COTAL_SPACE"), tls=variables.switch("COTAL_TLS")
    )


def _from_material(path: Path) -> PartialAccess:
    from connector_codex.cli.config.material import read_material

    if clashing := [name for name in _REPLACED_BY_MATERIAL if variables.text(name)]:
        raise SetupError(f"COTAL_LAUNCH_MATERIAL and {clashing[0]} are both set. Unset one.")
    material = read_material(path)
    user = None
    if u := material.user_auth:
        user = UserAuth(
            u.owner, u.actor, variables.checked_path(u.sentinel_creds_path), u.bearer_cmd
        )
    return PartialAccess(
        _servers(material.servers), auth=_one_auth(material.token, material.creds, user)
    )


def _from_variables() -> PartialAccess:
    auth = _one_auth(variables.text("COTAL_TOKEN"), variables.text("COTAL_CREDS"), _user_auth())
    return PartialAccess(_servers(variables.text("COTAL_SERVERS")), auth=auth)


def _one_auth(token: str | None, creds: str | None, user: UserAuth | None) -> Auth | None:
    offered: dict[str, Auth | None] = {
        "a token": Token(token) if token else None,
        "a creds file": Creds(variables.checked_path(creds)) if creds else None,
        "user credentials": user,
    }
    given = [kind for kind, auth in offered.items() if auth]
    if len(given) > 1:
        raise SetupError(f"The environment gives both {given[0]} and {given[1]}. Keep one.")
    return offered[given[0]] if given else None


def _user_auth() -> UserAuth | None:
    values = [variables.text(name) or "" for name in _USER]
    if not any(values):
        return None
    if not all(values):
        missing = _USER[values.index("")]
        raise SetupError(f"{missing} is not set. User credentials need all of {', '.join(_USER)}.")
    owner, actor, sentinel, command = values
    return UserAuth(owner, actor, variables.checked_path(sentinel), _argv(command))


def _argv(text: str) -> tuple[str, ...]:
    try:
        argv = json.loads(text)
    except ValueError:
        argv = None
    if not (argv and isinstance(argv, list) and all(a and isinstance(a, str) for a in argv)):
        raise SetupError('COTAL_BEARER_CMD must be a JSON array such as ["program", "argument"].')
    return tuple(argv)
