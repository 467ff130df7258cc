"""The system calls that reach past namespaces, as a filter that refuses them."""

import errno
import platform
import socket
import struct
from dataclasses import dataclass

from connector_codex.errors import SetupError


@dataclass(frozen=True)
class _Architecture:
    audit: int
    socket: int
    refused: tuple[int, ...]
    """add_key, request_key, keyctl, bpf, perf_event_open, userfaultfd and io_uring_setup."""


_ARCHITECTURES = {
    "x86_64": _Architecture(0xC000003E, 41, (248, 249, 250, 321, 298, 323, 425)),
    "aarch64": _Architecture(0xC00000B7, 198, (217, 218, 219, 280, 241, 282, 425)),
}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _AUDIT, _FIRST_ARGUMENT = 0, 4, 16
_X32_CALLS = 0x4000_0000
_ALLOW, _REFUSE = 0x7FFF_0000, 0x0005_0000 | errno.EPERM


def program() -> bytes:
    """Classic BPF. An instruction is a code, how far to jump if true and if false, and a value."""
    machine = _ARCHITECTURES.get(platform.machine())
    if machine is None:
        raise SetupError(f"The sandbox does not know {platform.machine()}", "Use x86-64 or arm64.")
    refuse = (_RETURN, 0, 0, _REFUSE)
    instructions = [
        *((_LOAD, 0, 0, _AUDIT), (_IF_EQUAL, 1, 0, machine.audit), refuse),
        *((_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), refuse),
        *(each for call in machine.refused for each in ((_IF_EQUAL, 0, 1, call), refuse)),
        (_IF_EQUAL, 0, 3, machine.socket),
        *((_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_EQUAL, 0, 1, socket.AF_VSOCK), refuse),
        (_RETURN, 0, 0, _ALLOW),
    ]
    return b"".join(struct.pack("HBBI", *each) for each in instructions)
