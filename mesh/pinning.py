"""Trusting a server by the hash of its certificate, with no authority."""

import base64
import hashlib
import ssl

SERVER_NAME = "pinned.invalid"
"""The name that a client with a pin asks for, so that a server can keep another certificate too."""


class WrongPin(ssl.SSLCertVerificationError):
    """The server's certificate is not the pinned one."""


def pin_of(certificate: bytes) -> str:
    """Return the pin of a certificate, which is given in DER."""
    return base64.urlsafe_b64encode(hashlib.sha256(certificate).digest()).decode().rstrip("=")


def trusting(pin: str) -> ssl.SSLContext:
    """Return a context whose handshake fails unless the server has that certificate and its key."""

    class Pinned(ssl.SSLObject):
        def do_handshake(self) -> None:
            super().do_handshake()
            if pin_of(self.getpeercert(binary_form=True) or b"") != pin:
                raise WrongPin

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.sslobject_class = Pinned
    return context
