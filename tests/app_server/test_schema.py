"""All that we send, against the schema of the real binary. Codex ignores a misspelled field."""

import inspect
import json
import re
import subprocess
from contextlib import suppress

import jsonschema
import pytest

from connector_codex.app_server import Refused, ToolCall, UserInputRequest, server, wire
from connector_codex.app_server.process import CodexProcess
from connector_codex.runtime.config.binary import find_binary
from tests.app_server.test_turns import LOOK_UP
from tests.support.folders import scratch_folder
from tests.support.model import CODEX_BIN


def closed(schema):
    """The schema, changed to reject every property that it does not name."""
    if isinstance(schema, list):
        return [closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "properties" in schema and "oneOf" in schema:
        shared = schema.pop("properties")
        for branch in schema["oneOf"]:
            branch["properties"] = shared | branch.get("properties", {})
    strict = {"additionalProperties": False} if "properties" in schema else {}
    return strict | {key: closed(value) for key, value in schema.items()}


@pytest.fixture(scope="module")
def schemas():
    with scratch_folder() as folder:
        generate = ["app-server", "generate-json-schema", "--experimental", "--out", folder]
        subprocess.run(
            [find_binary(CODEX_BIN).path, *generate], env={"CODEX_HOME": folder}, check=True
        )
        return {
            path.stem: closed(json.loads(path.read_bytes())) for path in folder.glob("[A-Z]*.json")
        }


def check(schemas, name, message):
    jsonschema.Draft7Validator(schemas[name]).validate(message)


async def test_every_call_fits_the_schema(machine, schemas, monkeypatch):
    sent, send = [], CodexProcess.send

    def record(child, line):
        sent.append(b"".join(line))
        send(child, sent[-1:])

    monkeypatch.setattr(CodexProcess, "send", record)
    async with machine.running() as peer:
        codex, talk = peer.server, await peer.open(tools=[LOOK_UP], instructions="Be brief.")
        thread = talk.thread.id
        await talk.chat()
        await peer.open(resume=talk)
        for call in (
            codex.ping(),
            codex.models(),
            codex.hooks(machine.workspace),
            codex.recent_turns(thread),
            codex.threads_idle_since(0),
            codex.add_instructions(thread, "Be kind."),
            codex.revert(thread, before="turn"),
            codex.steer(thread, "turn", "text", client_id="m"),
            codex.interrupt(thread, "turn"),
            codex.use_model(thread, "other"),
            codex.compact(thread),
            codex.unsubscribe(thread),
            codex.unload_now(thread),
            codex.delete(thread),
            codex.log_in("sk-made-up"),
        ):
            with suppress(Refused):
                await call

    messages = [json.loads(line) for line in sent]
    for message in messages:
        check(schemas, "ClientRequest" if "id" in message else "ClientNotification", message)
    written = re.findall(r'(?:_call|_open)\(\s*"([^"]+)"', inspect.getsource(server))
    assert {message["method"] for message in messages} == {*written, "initialized"}


def test_every_answer_fits_the_schema(schemas):
    answers = []
    call = ToolCall("turn", "tool", {}, reply=lambda it: answers.append(("DynamicToolCall", it)))
    call.respond("text")
    call.decline()
    question = UserInputRequest(
        "turn", (), reply=lambda it: answers.append(("ToolRequestUserInput", it))
    )
    question.respond({"id": "text"})
    question.decline()
    kinds = (
        "CommandExecutionRequestApproval",
        "FileChangeRequestApproval",
        "PermissionsRequestApproval",
        "McpServerElicitationRequest",
    )
    answers += zip(kinds, wire.FIXED_ANSWERS.values(), strict=True)
    for kind, answer in answers:
        check(schemas, f"{kind}Response", answer)


def test_every_notification_that_we_opt_out_of_exists(schemas):
    known = {
        each["properties"]["method"]["enum"][0] for each in schemas["ServerNotification"]["oneOf"]
    }
    assert set(wire.UNUSED_NOTIFICATIONS) <= known


@pytest.mark.parametrize(
    "params",
    [
        {"threadId": "t", "input": [], "clientMessageId": "m"},
        {"threadId": "t", "input": [{"type": "text", "text": "", "txet": ""}]},
    ],
)
def test_the_check_rejects_a_misspelled_field(schemas, params):
    with pytest.raises(jsonschema.ValidationError):
        check(schemas, "ClientRequest", {"id": 1, "method": "turn/start", "params": params})
