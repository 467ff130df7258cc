"""Giving freed memory back to the system."""

import ctypes

import anyio

INTERVAL = 30
"""Seconds between two trims."""


async def keep_trimming() -> None:
    """Have glibc release the free pages inside its heap. By itself it releases only the top.

    Each read of a socket or a pipe briefly takes 256 kB, so the heap keeps gaining holes.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        await anyio.sleep(INTERVAL)
        trim(ctypes.c_size_t(0))
