"""A real model behind the peer, under llama.cpp's server. It takes minutes, so it is opt-in.

LOCAL_MODEL=small.gguf scripts/test -m local_model
"""

import os
import subprocess
from contextlib import suppress

import aiohttp
import anyio
import pytest

from tests.support.broker import free_port

PROFILE = """
model = "small"
model_provider = "llama"
model_context_window = 8192

[model_providers.llama]
name = "llama.cpp"
base_url = "http://127.0.0.1:{port}/v1"
"""


@pytest.fixture
async def port():
    port = free_port()
    argv = ["llama-server", "--model", os.environ["LOCAL_MODEL"], "--port", str(port)]
    argv += ["--predict", "40", "--temp", "0"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    async with await anyio.open_process(argv, **quiet) as server, aiohttp.ClientSession() as http:
        while server.returncode is None:
            with suppress(aiohttp.ClientError):
                await http.get(f"http://127.0.0.1:{port}/health", raise_for_status=True)
                break
            await anyio.sleep(0.2)
        assert server.returncode is None, "llama-server did not start"
        yield port
        server.kill()


@pytest.mark.local_model
@pytest.mark.timeout(900)
async def test_a_local_model_answers_and_its_history_outlasts_an_overflow(user, port):
    async def says(text):
        up = [*user.program, "up", "--profile", "local"]
        options = {"env": user.env, "cwd": user.workspace, "check": False}
        done = await anyio.run_process(up, input=f"{text}\n".encode(), **options)
        return done.returncode, (done.stdout + done.stderr).decode()

    (user.home / ".codex").mkdir()
    (user.home / ".codex/local.config.toml").write_text(PROFILE.format(port=port))

    first, _ = await says("My favourite animal is the heron.")
    _, overflow = await says("Read this log. " + "error 17 " * 10_000)
    last, answer = await says("What is my favourite animal?")

    assert (first, last) == (0, 0)
    assert "too long for the model" in overflow
    assert "heron" in answer
