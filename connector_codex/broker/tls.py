"""The gateway's certificates: its own, which invitations pin, and one from `--tls-cert`."""

import ssl
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from connector_codex.errors import SetupError
from connector_codex.state import write_whole
from mesh import pinning

_END = "-----END CERTIFICATE-----"


@dataclass(frozen=True)
class Certificate:
    chain: Path
    key: Path
    names: tuple[str, ...]

    @classmethod
    def read(cls, chain: Path, key: Path) -> Self:
        """Read a certificate, and refuse one that no client would accept."""
        from cryptography import x509

        try:
            pem, _ = chain.read_bytes(), key.read_bytes()
            _serving(chain, key)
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
        return cls(chain, key, hosts)


class ServerTls:
    """Chooses the certificate for each connection.

    A client with a pin always gets our own, so that its invitation outlasts a later `--tls-cert`.
    """

    def __init__(self, state_dir: Path, issued: Certificate | None) -> None:
        path = _own_certificate(state_dir)
        self._context = self._own = _serving(path, path)
        self._issued = issued
        self._loaded: list[int] = []

    def context(self) -> ssl.SSLContext:
        """Return the context for a new connection, with any renewal taken up."""
        if issued := self._issued:
            with suppress(OSError):  # The renewal may be half done.
                changed = [path.stat().st_ctime_ns for path in (issued.chain, issued.key)]
                if changed != self._loaded:
                    self._context, self._loaded = _serving(issued.chain, issued.key), changed
                    self._context.sni_callback = self._choose
        return self._context

    def _choose(
        self, connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object
    ) -> None:
        if name == pinning.SERVER_NAME:
            connection.context = self._own


def own_pin(state_dir: Path) -> str:
    """Return the pin of our own certificate, which is made on first use."""
    path = _own_certificate(state_dir)
    try:
        _serving(path, path)
        certificate = path.read_text(encoding="ascii").partition(_END)[0] + _END
        return pinning.pin_of(ssl.PEM_cert_to_DER_cert(certificate))
    except (ssl.SSLError, ValueError):
        remedy = "Restore it, or delete it and invite everyone again."
        raise SetupError(f"{path} is damaged", remedy) from None


def _serving(chain: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(chain, key, password="")
    return context


def _own_certificate(state_dir: Path) -> Path:
    path = state_dir / "mesh" / "gateway.pem"
    if not path.exists():
        write_whole(path, _new_certificate_and_key(), durably=True)
    return path


def _new_certificate_and_key() -> bytes:
    """Make a certificate that never needs renewing, since a pin ignores names and dates."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=cotal-codex")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime.now(UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .sign(key, hashes.SHA256())
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return certificate.public_bytes(pem) + key.private_bytes(
        pem, pkcs8, serialization.NoEncryption()
    )
