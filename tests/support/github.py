"""A stand-in for GitHub, whose every request and reply is checked against GitHub's own description.

The description does not cover ETags, rate limits or paging, which follow GitHub's REST guide.
"""

import hashlib
import json
import os
import re
from collections import defaultdict
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import cache
from itertools import count
from pathlib import Path

import pytest
from aiohttp import web
from jsonschema import Draft4Validator

from tests.support.gitea import TOOLS

OPENAPI = Path(os.environ.get("GITHUB_OPENAPI") or TOOLS / "openapi/node_modules/@octokit/openapi")
TOKEN = "the-forges-own-token"
REPOSITORY = "acme/app"
PEOPLE = {"bot": "write", "wendy": "write", "olga": "admin", "rita": "read", "sam": None}

_REPO = "/repos/{owner}/{repo}"
_BLANK = {"integer": 1, "number": 1, "boolean": False, "array": [], "string": "x"}


@asynccontextmanager
async def serving(handler):
    runner = web.ServerRunner(web.Server(handler, access_log=None), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@cache
def _description():
    assert OPENAPI.exists(), "Run scripts/install-tools first."
    return json.loads((OPENAPI / "generated/api.github.com.json").read_bytes())


def _as_json_schema(node):
    """Follow the references, and spell OpenAPI's `nullable` as JSON Schema does."""
    if isinstance(node, list):
        return [*map(_as_json_schema, node)]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        _, _, kind, name = node["$ref"].split("/")
        return _as_json_schema(_description()["components"][kind][name])
    node = {k: _as_json_schema(v) for k, v in node.items() if k not in ("example", "examples")}
    if node.get("nullable") is True and "type" in node:
        node["type"] = [node["type"], "null"]
        if "enum" in node:
            node["enum"] = [*node["enum"], None]
    return node


@cache
def _operation(method, template):
    return _as_json_schema(_description()["paths"][template][method.lower()])


def _filled(schema, value=...):
    """Add to the value whatever the schema requires. A field that it does not know is an error."""
    schema = (schema.get("oneOf") or schema.get("anyOf") or [schema])[0]
    kinds = schema.get("type", "object")
    if value is ...:
        if "null" in kinds:
            return None
        value = schema["enum"][0] if "enum" in schema else _BLANK.get(kinds, {})
    if isinstance(value, list):
        return [_filled(schema["items"], each) for each in value]
    if isinstance(value, dict):
        value = dict.fromkeys(schema.get("required", ()), ...) | value
        return {name: _filled(schema["properties"][name], each) for name, each in value.items()}
    return value


def _user(login):
    return {"login": login, "id": [*PEOPLE].index(login) + 1}


class GitHub:
    """One repository. `log` has the method, path and status of every request."""

    def __init__(self):
        self.pulls, self.log, self.violations = {}, [], []
        self.comments, self.reviews, self.on_lines = (defaultdict(list) for _ in range(3))
        self.runs, self.statuses, self.job_logs = defaultdict(dict), defaultdict(dict), {}
        self.token, self.pushes, self.failure = TOKEN, 0, lambda request: None
        self.tip_of = lambda branch: hashlib.sha1(branch.encode()).hexdigest()
        self._ids, self._seconds, self._checked = count(1), count(1_800_000_000), {}
        self._routes = {
            ("GET", "/user"): lambda r: _user("bot"),
            ("GET", _REPO): lambda r: {"permissions": {"admin": False, "push": True, "pull": True}},
            ("GET", f"{_REPO}/pulls"): self._list_pulls,
            ("POST", f"{_REPO}/pulls"): lambda r: self._shown(self.open(**r.fields)),
            ("GET", f"{_REPO}/pulls/{{pull_number}}"): lambda r: self._shown(r.number),
            ("GET", f"{_REPO}/pulls/{{pull_number}}/reviews"): lambda r: self.reviews[r.number],
            ("GET", f"{_REPO}/pulls/{{pull_number}}/comments"): lambda r: self.on_lines[r.number],
            ("GET", f"{_REPO}/issues/{{issue_number}}/comments"): lambda r: self.comments[r.number],
            ("POST", f"{_REPO}/issues/{{issue_number}}/comments"): lambda r: self.comment(
                r.number, "bot", **r.fields
            ),
            ("GET", f"{_REPO}/collaborators/{{username}}/permission"): self._permission,
            ("GET", f"{_REPO}/commits/{{ref}}/check-runs"): self._check_runs,
            ("GET", f"{_REPO}/commits/{{ref}}/status"): self._status,
            ("GET", f"{_REPO}/actions/jobs/{{job_id}}/logs"): self._redirect_to_log,
        }

    # What people do

    def open(self, head, base="main", title="", body=""):
        number = len(self.pulls) + 1
        self.pulls[number] = {"head": head, "base": base, "title": title, "body": body}
        self.change(number, state="open", merged_at=None)
        return number

    def change(self, number, **fields):
        self.pulls[number] |= {**fields, "updated_at": self._now()}

    def merge(self, number):
        self.change(number, state="closed", merged_at=self._now())

    def comment(self, number, login, body):
        self.comments[number].append(comment := self._said(number, login, body, "created_at"))
        return comment

    def review(self, number, login, state, body="", lines=()):
        self.reviews[number].append(review := self._said(number, login, body, "submitted_at"))
        review["state"] = state
        for text in lines:
            place = {"path": "app.py", "line": 1, "diff_hunk": "@@ -1 +1 @@\n+two"}
            said = self._said(number, login, text, "created_at") | place
            self.on_lines[number].append(said | {"pull_request_review_id": review["id"]})
        if state == "PENDING":
            del review["submitted_at"]
        return review

    def check(self, number, name, conclusion, log=None):
        run = {"id": next(self._ids), "name": name, "conclusion": conclusion}
        run["status"] = "completed" if conclusion else "in_progress"
        if log:
            run["app"], self.job_logs[run["id"]] = {"slug": "github-actions"}, log
        self.runs[self.tip_of(self.pulls[number]["head"])][name] = run

    def status(self, number, context, state, description):
        status = {"context": context, "state": state, "description": description}
        self.statuses[self.tip_of(self.pulls[number]["head"])][context] = status

    @property
    def charged(self):
        return sum(status != 304 for _, _, status in self.log)

    # The API

    async def handle(self, request):
        try:
            response = await self._handle(request)
        except Exception as error:
            self.violations.append(f"{request.method} {request.path_qs}: {error!r}"[:2000])
            response = web.Response(status=500)
        self.log.append((request.method, request.path, response.status))
        response.headers["x-ratelimit-limit"] = "5000"
        return response

    async def handle_log(self, request):
        if "Authorization" in request.headers:
            self.violations.append("The token was sent to the host of the logs.")
        return web.Response(text=self.job_logs[int(request.path[1:])])

    async def _handle(self, http):
        if http.headers.get("Authorization") != f"Bearer {self.token}":
            return web.json_response({"message": "Bad credentials"}, status=401)
        template, request = await self._checked_request(http)
        operation = _operation(http.method, template)
        result = self._routes[http.method, template](request)
        if failure := self.failure(http):  # The request has been carried out all the same.
            return web.Response(status=failure)
        if isinstance(result, web.Response):
            assert str(result.status) in operation["responses"]
            return result
        status, headers = 201 if http.method == "POST" else 200, {}
        if isinstance(result, list):
            size, page = int(http.query.get("per_page", 30)), int(http.query.get("page", 1))
            assert size <= 100
            if len(result) > page * size:
                headers["Link"] = f'<{http.url.update_query(page=page + 1)}>; rel="next"'
            result = result[(page - 1) * size : page * size]
        headers["ETag"] = f'"{hashlib.sha1(json.dumps(result).encode()).hexdigest()}"'
        if http.headers.get("If-None-Match") == headers["ETag"]:
            return web.Response(status=304)
        schema = operation["responses"][str(status)]["content"]["application/json"]["schema"]
        if isinstance(result, list):
            assert schema["type"] == "array"
            body = [self._checked_reply(schema["items"], each) for each in result]
        else:
            body = self._checked_reply(schema, result)
        return web.json_response(body, status=status, headers=headers)

    def _checked_reply(self, schema, value):
        if (key := (id(schema), json.dumps(value))) not in self._checked:
            self._checked[key] = _filled(schema, value)
            Draft4Validator(schema).validate(self._checked[key])
        return self._checked[key]

    async def _checked_request(self, http):
        patterns = ((t, re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", t)) for _, t in self._routes)
        matches = ((t, re.fullmatch(f"/api/v3{pattern}", http.path)) for t, pattern in patterns)
        [(template, in_path), *_] = [(t, match.groupdict()) for t, match in matches if match]
        operation = _operation(http.method, template)
        schemas = {each["name"]: each["schema"] for each in operation.get("parameters", ())}
        for name, value in {**in_path, **http.query}.items():
            is_a_number = schemas[name].get("type") == "integer"
            Draft4Validator(schemas[name]).validate(int(value) if is_a_number else value)
        request = _Request(in_path, http.query, await http.json() if http.can_read_body else {})
        if request.fields:
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            Draft4Validator(schema | {"additionalProperties": False}).validate(request.fields)
        return template, request

    def _list_pulls(self, request):
        query, numbers = request.query, sorted(self.pulls, reverse=True)
        if (query.get("sort"), query.get("direction")) == ("updated", "desc"):
            numbers.sort(key=lambda number: self.pulls[number]["updated_at"], reverse=True)
        return [
            self._shown(number)
            for number in numbers
            if query.get("state", "open") in ("all", self.pulls[number]["state"])
            and query.get("head") in (None, f"acme:{self.pulls[number]['head']}")
        ]

    def _shown(self, number):
        pull = self.pulls[number]
        # A pull request embeds its repository, so any push changes the ETag of their list.
        repo = {"id": 1, "size": self.pushes if number == 1 else 0}
        sides = {
            side: {"ref": pull[side], "sha": self.tip_of(pull[side]), "repo": repo}
            for side in ("head", "base")
        }
        return pull | sides | {"number": number, "html_url": f"https://forge.invalid/pull/{number}"}

    def _permission(self, request):
        if permission := PEOPLE[request.path["username"]]:
            return {"permission": permission}
        return web.json_response({"message": "Not Found"}, status=404)

    def _check_runs(self, request):
        return {"check_runs": [*self.runs[request.path["ref"]].values()]}

    def _status(self, request):
        return {"state": "pending", "statuses": [*self.statuses[request.path["ref"]].values()]}

    def _redirect_to_log(self, request):
        return web.Response(status=302, headers={"Location": f"{self.logs_url}/{request.number}"})

    def _said(self, number, login, body, date):
        self.change(number)
        return {"id": next(self._ids), "user": _user(login), "body": body, date: self._now()}

    def _now(self):
        return f"{datetime.fromtimestamp(next(self._seconds), UTC):%Y-%m-%dT%H:%M:%SZ}"


class _Request:
    def __init__(self, path, query, fields):
        self.path, self.query, self.fields = path, query, fields
        self.number = next((int(v) for k, v in path.items() if k.endswith(("number", "id"))), None)


@pytest.fixture
async def github():
    forge = GitHub()
    async with serving(forge.handle) as forge.url, serving(forge.handle_log) as forge.logs_url:
        yield forge
    assert forge.violations == []
