"""Where the mesh of `up` lets other machines in, and under what certificate."""

import socket
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path
from typing import Self

from connector_codex.cli.config.flags import UpFlags
from connector_codex.errors import SetupError


@dataclass(frozen=True)
class Certificate:
    chain: Path
    key: Path
    names: tuple[str, ...]
    pem: bytes
    """Without its issuers."""

    @classmethod
    def read(cls, chain: Path, key: Path) -> Self:
        """Raises if no client would accept it, since the server would start all the same."""
        from cryptography import x509
        from cryptography.hazmat.primitives.serialization import Encoding

        try:
            pem, _ = chain.read_bytes(), key.read_bytes()
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
            leaf = x509.load_pem_x509_certificates(pem)[0]
            names = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        except (ssl.SSLError, ValueError):
            raise SetupError(
                f"{chain} and {key} are not a certificate and its key",
                "Give --tls-cert and --tls-key as PEM files, with no passphrase.",
            ) from None
        except x509.ExtensionNotFound:
            raise SetupError(
                f"The certificate {chain} names no host", "Get one with a subjectAltName."
            ) from None
        if (end := leaf.not_valid_after_utc) < datetime.now(UTC):
            raise SetupError(f"The certificate {chain} expired on {end:%Y-%m-%d}", "Renew it.")
        addresses = map(str, names.get_values_for_type(x509.IPAddress))
        hosts = (*names.get_values_for_type(x509.DNSName), *addresses)
        return cls(chain, key, hosts, leaf.public_bytes(Encoding.PEM))


@dataclass(frozen=True)
class Door:
    host: str
    """An address of this machine, or the one that stands for all of them."""
    port: int
    name: str
    """What others dial."""
    tls: Certificate | None

    @classmethod
    def asked_for(cls, flags: UpFlags) -> Self | None:
        chain = flags.tls_cert
        if flags.tls_key and not chain:
            raise SetupError("--tls-key has no certificate", "Give --tls-cert too.")
        if not flags.listen:
            if chain:
                raise SetupError("--tls-cert is for other machines", "Give --listen too.")
            return None
        name, port = flags.listen.host, flags.listen.port
        try:
            host = str(socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0][4][0])
        except (OSError, UnicodeError):
            raise SetupError(
                f"--listen names {name}, which has no address", "Give one of this machine's."
            ) from None
        if ip_address(host).is_unspecified:
            name = socket.gethostname()
        tls = Certificate.read(chain, flags.tls_key or chain) if chain else None
        if tls and name not in tls.names:
            name = next((each for each in tls.names if "*" not in each), name)
        return cls(host, port, name, tls)

    @property
    def from_here(self) -> str:
        """The address at which this machine reaches it."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)

    def check_free(self) -> None:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            socket.create_server((self.host, self.port), family=family).close()
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0]
            raise SetupError(
                f"Cannot listen on {address(self.host, self.port)}: {reason}",
                "Give --listen a free port on an address of this machine.",
            ) from None


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
