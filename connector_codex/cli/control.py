"""Calling a running peer through its control socket."""

from pathlib import Path
from typing import Any

import aiohttp

from connector_codex.errors import SetupError
from connector_codex.host.control.keys import ControlKeys
from connector_codex.state import StateFolder


async def call(state_dir: Path, path: str, **body: object) -> Any:
    folder = StateFolder(state_dir)
    if not folder.in_use():
        remedy = "Start it, or choose another with --name or --state-dir."
        raise SetupError(f"No peer is running on {state_dir}", remedy)
    headers = {"Authorization": ControlKeys.of(folder).authorization}
    try:
        with folder.socket_address() as address:
            async with (
                aiohttp.ClientSession(
                    connector=aiohttp.UnixConnector(address), timeout=aiohttp.ClientTimeout()
                ) as session,
                session.post(f"http://peer{path}", json=body, headers=headers) as response,
            ):
                if not response.ok:
                    raise SetupError(await response.text())
                return await response.json()
    except aiohttp.ClientError:
        remedy = "If it is starting or stopping, try again. Otherwise restart it."
        raise SetupError(f"The peer on {state_dir} does not answer", remedy) from None
