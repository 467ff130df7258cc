"""Each rule of the system call filter, tried from inside a sandbox.

Every call is malformed or only asks for the process's id, so it does nothing even if it gets
through. The kernel would then answer with a value or with another error than the filter's EPERM.
"""

import platform
import socket
import sys
from pathlib import Path

from tests.support.machine import put

ON_X86 = platform.machine() == "x86_64"
SOCKET = 41 if ON_X86 else 198
REFUSED = {
    "add_key": (248 if ON_X86 else 217, 0, 0, 0, 0, 0),
    "request_key": (249 if ON_X86 else 218, 0, 0, 0, 0),
    "keyctl": (250 if ON_X86 else 219, -1),
    "bpf": (321 if ON_X86 else 280, -1, 0, 0),
    "perf_event_open": (298 if ON_X86 else 241, 0, 0, 0, 0, -1),
    "userfaultfd": (323 if ON_X86 else 282, -1),
    "io_uring_setup": (425, 0, 0),
    "vsock": (SOCKET, int(socket.AF_VSOCK), -1, 0),
    "x32": (0x4000_0000 + 39,),
}
ALLOWED = {"another_socket": (SOCKET, int(socket.AF_UNIX), -1, 0)}

CALL = """
import ctypes, errno
libc = ctypes.CDLL(None, use_errno=True)
for name, arguments in {calls}.items():
    failed = libc.syscall(*map(ctypes.c_long, arguments)) == -1
    print(name, errno.errorcode[ctypes.get_errno()] if failed else "worked")
"""
CALL_AS_I386 = """
import ctypes, errno, mmap
code = mmap.mmap(-1, 8, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
code.write(bytes.fromhex("b814000000 cd80 c3"))  # mov eax, 20 (getpid); int 0x80; ret
getpid = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(code)))
print("i386", errno.errorcode.get(-getpid(), "worked"))
"""


async def test_each_listed_call_is_refused_and_others_reach_the_kernel(machine):
    script = CALL.format(calls=REFUSED | ALLOWED)
    expected = [*(f"{name} EPERM" for name in REFUSED), "another_socket EINVAL"]
    if ON_X86:
        script += CALL_AS_I386
        expected.append("i386 EPERM")
    put(machine.workspace / "calls.py", script)
    machine.put_on_path(Path(sys.executable).parent)
    lines = (await machine.run("python -u calls.py")).splitlines()
    assert [line for line in expected if line not in lines] == []
