"""Reading what is piped into `ask` and `chat`."""

import codecs
import os
import sys
from contextlib import suppress
from typing import TextIO

import anyio

from connector_codex.client.uploads import LocalFile
from connector_codex.errors import SetupError
from connector_codex.protocol import MAX_ATTACHED, image_type
from connector_codex.system.tasks import background

PATIENCE = 1
"""Seconds before saying that stdin has not ended."""


async def piped_in() -> str | LocalFile:
    """Read all of stdin, as text or as an image. A terminal is not read."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""

    async def explain() -> None:
        await anyio.sleep(PATIENCE)
        print("Waiting for stdin to end. To send nothing from it, add </dev/null.", file=sys.stderr)

    async with background() as tasks:
        tasks.start_soon(explain)
        content = await _read_stdin()
    if len(content) > MAX_ATTACHED:
        raise SetupError(f"Stdin holds more than {MAX_ATTACHED // 10**6} MB", "Send less.")
    if image_type(content):
        return LocalFile.of("stdin", content)
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise SetupError("Stdin is neither text nor an image", "Send it with --file.")
    return text.replace("\r\n", "\n")


async def _read_stdin() -> bytes:
    """Read stdin without a thread, which would outlive a timeout or a signal."""
    content = bytearray()
    while len(content) <= MAX_ATTACHED:
        with suppress(PermissionError):  # A plain file cannot be polled, and never blocks.
            await anyio.wait_readable(0)
        if not (chunk := os.read(0, 2**16)):
            break
        content += chunk
    return bytes(content)


def open_stdin() -> TextIO:
    """Open stdin anew, since Python cannot exit while a thread is blocked on `sys.stdin`."""
    return open(0, encoding="utf-8-sig", errors="replace", closefd=False)
