"""A kernel filter that refuses the system calls which reach past namespaces.

Keyrings and VM sockets belong to no namespace: a command could read the operator's keys through
the first, and call the machine's host through the second. The other calls open large parts of the
kernel that no project needs, and io_uring would make sockets where the filter cannot see it.
"""

import errno
import platform
import socket
import struct

from connector_codex.errors import SetupError

_MACHINES = ("x86_64", "aarch64")
"""The numbers below are given for each of these, in this order."""
_ARCHITECTURE = (0xC000003E, 0xC00000B7)
_SOCKET = (41, 198)
_REFUSED = {
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_FIRST_X32_CALL = 0x4000_0000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER_FIELD, _ARCHITECTURE_FIELD, _FIRST_ARGUMENT_FIELD = 0, 4, 16


def program() -> bytes:
    """Build the filter, in classic BPF."""
    if platform.machine() not in _MACHINES:
        raise SetupError(f"The sandbox does not know {platform.machine()}", "Use x86-64 or arm64.")
    machine = _MACHINES.index(platform.machine())
    allow = _instruction(_RETURN, 0x7FFF_0000)
    refuse = _instruction(_RETURN, 0x0005_0000 | errno.EPERM)

    # The 32-bit conventions number their calls differently, so they would get past the list.
    steps = [_instruction(_LOAD, _ARCHITECTURE_FIELD)]
    steps += [_instruction(_IF_EQUAL, _ARCHITECTURE[machine], then_skip=1), refuse]
    steps += [_instruction(_LOAD, _NUMBER_FIELD)]
    steps += [_instruction(_IF_AT_LEAST, _FIRST_X32_CALL, else_skip=1), refuse]
    for numbers in _REFUSED.values():
        steps += [_instruction(_IF_EQUAL, numbers[machine], else_skip=1), refuse]
    steps += [_instruction(_IF_EQUAL, _SOCKET[machine], then_skip=1), allow]
    steps += [_instruction(_LOAD, _FIRST_ARGUMENT_FIELD)]
    steps += [_instruction(_IF_EQUAL, socket.AF_VSOCK, else_skip=1), refuse]
    return b"".join([*steps, allow])


def _instruction(code: int, value: int, *, then_skip: int = 0, else_skip: int = 0) -> bytes:
    return struct.pack("HBBI", code, then_skip, else_skip, value)
