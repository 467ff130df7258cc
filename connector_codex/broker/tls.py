"""The certificate under which the broker accepts other machines."""

import ssl
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from connector_codex.errors import SetupError


@dataclass(frozen=True)
class Certificate:
    chain: Path
    key: Path
    names: tuple[str, ...]
    pem: bytes
    """The certificate alone, without the issuers that follow it in `chain`."""

    @classmethod
    def read(cls, chain: Path, key: Path) -> Self:
        """Read a certificate, and refuse one that no client would accept.

        nats-server does not check that, and would start all the same.
        """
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
