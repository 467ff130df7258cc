"""Creds files, and what their grants say about the holder."""

import base64
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from mesh.errors import Invalid
from mesh.wire import decode

MAX_FILE_CHARS = 1 << 20


@dataclass(frozen=True)
class Jwt:
    """A token and its claims. Checking the signature is the broker's job."""

    text: str = field(repr=False)
    claims: dict[str, Any] = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := re.fullmatch(r"[\w-]+\.([\w-]+)\.[\w-]+", text, re.ASCII):
            try:
                return cls(text, decode(base64.urlsafe_b64decode(match[1] + "==")))
            except ValueError:
                pass
        raise Invalid("The text is not a JWT.")

    @property
    def expires(self) -> float | None:
        return self._time("exp")

    @property
    def issued(self) -> float | None:
        return self._time("iat")

    def claim(self, *path: str) -> object:
        value: object = self.claims
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def _time(self, name: str) -> float | None:
        value = self.claim(name)
        return value if isinstance(value, int | float) and value > 0 else None


@dataclass(frozen=True)
class CredsFile:
    """A NATS creds file. nats-py's reader fails on CRLF, and spins for ever on a missing JWT."""

    path: Path
    jwt: Jwt
    key: Any = field(repr=False, compare=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        import nkeys  # It loads libsodium, which an open mesh has no use for.

        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(MAX_FILE_CHARS)
            jwt = Jwt.parse(_block(text, "NATS USER JWT"))
            key = nkeys.from_seed(bytearray(_block(text, "USER NKEY SEED").encode()))
        except OSError as error:
            raise Invalid(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        except (Invalid, ValueError, nkeys.NkeysError):
            raise Invalid(
                f"{path} is not a NATS creds file with a user JWT and a seed. Mint it again."
            ) from None
        if key.public_key.decode() != jwt.claim("sub"):
            raise Invalid(f"The seed in {path} does not belong to its JWT. Mint it again.")
        return cls(path, jwt, key)

    @property
    def nkey(self) -> str:
        return str(self.jwt.claim("sub"))

    def sign(self, nonce: str) -> bytes:
        return base64.b64encode(self.key.sign(nonce.encode()))


def _block(text: str, title: str) -> str:
    match = re.search(rf"BEGIN {title}-+\s+(\S+)", text)
    return match[1] if match else ""


@dataclass(frozen=True, kw_only=True)
class Grants:
    """Who a creds file is for and what it allows, as the broker will enforce it."""

    space: str
    principal: str
    actor: str
    lifecycle_uid: str | None
    """The uid that names the inbox. A person's one-shot credential has none."""
    roles: tuple[str, ...]
    """The holder's own role, and those that it may give to agents. Their grants look the same."""
    readable: tuple[str, ...]
    postable: tuple[str, ...]
    takes: tuple[str, ...]
    """The roles whose anycasts must be taken from the delivery daemon before work starts."""
    direct_get: bool
    """Whether the roster may be read without a watch."""
    backstop: bool
    """Whether the daemon's copies of channel posts may be read."""
    serves: bool
    """Whether the `agent` endpoint may be served."""
    expires: float | None
    """When the credentials end, in epoch seconds."""

    @property
    def role(self) -> str | None:
        """The role, where there is no doubt which."""
        return self.roles[0] if len(self.roles) == 1 else None

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.of(CredsFile.read(Path(path)))

    @classmethod
    def of(cls, creds: CredsFile) -> Self:
        publish, subscribe = _allowed(creds.jwt, "pub"), _allowed(creds.jwt, "sub")
        senders = _rows(publish, r"cotal\.([\w-]+)\.inst\.\*\.\*\.(\w+)\.(\w+)")
        if not senders:
            raise Invalid(
                f"{creds.path} holds no Cotal agent's grants. "
                "Mint one with `cotal auth mint NAME --profile agent --provision`."
            )
        space, owner, actor = senders[0]
        prefix, consumer = rf"cotal\.{space}", r"\$JS\.API\.CONSUMER"
        uids = _rows(publish, rf"{consumer}\.INFO\.DM_{space}\.dm_{owner}-{actor}-(\w+)")
        roles = _rows(publish, rf"{consumer}\.INFO\.TASK_{space}\.svc_([\w-]+)")
        return cls(
            space=space,
            principal=f"{owner}.{actor}",
            actor=actor,
            lifecycle_uid=uids[0] if uids else None,
            roles=tuple(dict.fromkeys(roles)),
            readable=_rows(subscribe, rf"{prefix}\.chat\.\*\.\*\.(.+)"),
            postable=_rows(publish, rf"{prefix}\.chat\.{owner}\.{actor}\.(.+)"),
            takes=_rows(publish, rf"{prefix}\.take\.([\w-]+)\..+"),
            direct_get=f"$JS.API.DIRECT.GET.KV_cotal_presence_{space}" in publish.split(),
            backstop=bool(_rows(publish, rf"{consumer}\.MSG\.NEXT\.DLV_{space}\..+")),
            serves=bool(_rows(subscribe, rf"{prefix}\.ep\.prin\.agent\.{owner}\.{actor}\..+")),
            expires=creds.jwt.expires,
        )


def _allowed(jwt: Jwt, verb: str) -> str:
    rows = jwt.claim("nats", verb, "allow")
    return "\n".join(map(str, rows)) if isinstance(rows, list) else ""


def _rows(allowed: str, pattern: str) -> tuple[Any, ...]:
    return tuple(re.findall(f"^{pattern}$", allowed, re.ASCII | re.MULTILINE))
