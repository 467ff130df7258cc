"""Migrates each released format of the journal to today's. The caller holds one transaction."""

import json
import sqlite3
from importlib.resources import files
from typing import Any

from connector_codex.host.request import (
    OPERATOR,
    Author,
    ByConsole,
    ByMessage,
    Incoming,
    Reply,
    ReplyAddress,
    Request,
    ScopeId,
    StoredModelInput,
    Text,
)

FORMAT = 3

_FORMAT_1_TABLES = "scopes requests outbox context sent turns cursors inbox peer".split()  # noqa: SIM905
_FROM_FORMAT_1 = """
INSERT INTO threads SELECT name, thread, cwd, has_history, instructions, tools, chosen_model, model,
    thread_tokens, cancel_untold, last_active, 0, 0, NULL, 0, NULL
    FROM old_scopes WHERE last_active OR thread NOTNULL;
INSERT INTO cancels SELECT name, cancelled_at FROM old_scopes
    WHERE cancelled_at AND name LIKE 'dm:%';
INSERT INTO loops SELECT name, idle_turns, paused, heard_at FROM old_scopes WHERE idle_turns;
INSERT INTO turns (scope, at, model, turns, tokens, outcome)
    SELECT name, 0, model, turns, tokens, 'unknown' FROM old_scopes WHERE turns OR tokens;
INSERT INTO turns (scope, at, charged, turns, outcome)
    SELECT scope, at, scope, 0, 'unknown' FROM old_turns;
INSERT INTO outcomes SELECT arrival, key, outcome, done_at FROM old_requests WHERE outcome NOTNULL;
INSERT INTO requests SELECT arrival, key, scope, is_anycast(body), as_request(body, at)
    FROM old_requests WHERE outcome IS NULL;
INSERT INTO attempts SELECT key, batch, thread,
    coalesce(past, iif(batch NOTNULL, 'UNKNOWN', 'NONE')), 0, 0, told, 'NONE', NULL
    FROM old_requests LEFT JOIN old_scopes ON name = scope WHERE outcome IS NULL;
INSERT INTO parked SELECT key, at FROM old_requests WHERE parked AND outcome IS NULL;
INSERT INTO outbox SELECT place, at, sent, as_reply(body) FROM old_outbox;
INSERT INTO background SELECT scope, key, at, at, as_talk(key, sender, text, at)
    FROM old_context ORDER BY rowid;
INSERT INTO sent SELECT *, NULL FROM old_sent;
INSERT INTO cursors SELECT *, NULL FROM old_cursors;
INSERT INTO inbox SELECT * FROM old_inbox;
INSERT INTO peer SELECT * FROM old_peer;
"""
"""A channel's last cancel is left behind, since format 1 may have dated it by the wrong clock."""


_FROM_FORMAT_2 = f"""
CREATE TABLE reply_files (sha256 TEXT NOT NULL UNIQUE, content BLOB NOT NULL);
CREATE TABLE pulls (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    repository TEXT NOT NULL,
    ended_at   REAL,
    body       TEXT NOT NULL
);
CREATE TABLE pull_items (
    pull INTEGER NOT NULL REFERENCES pulls (id) ON DELETE CASCADE,
    item TEXT NOT NULL,
    PRIMARY KEY (pull, item)
) WITHOUT ROWID;
ALTER TABLE spending ADD COLUMN input INTEGER NOT NULL DEFAULT 0;
ALTER TABLE spending ADD COLUMN cached INTEGER NOT NULL DEFAULT 0;
ALTER TABLE spending ADD COLUMN output INTEGER NOT NULL DEFAULT 0;
ALTER TABLE spending ADD COLUMN estimated INTEGER NOT NULL DEFAULT 0;
UPDATE outbox SET body = with_parts(body);
UPDATE requests SET body = by_console(body)
    WHERE json_extract(body, '$.asker.sender.principal') = '{OPERATOR}';
"""
"""In format 3 a reply has parts and files, spending has parts, and the console is a route.
Pull requests are new.
"""


def bring_up_to_date(db: sqlite3.Connection, version: int) -> None:
    """Migrate a journal of an earlier format. Version 0 is a new file."""
    if version == 0:
        _create_tables(db)
    elif version == 1:
        _from_format_1(db)
    else:
        db.create_function("with_parts", 1, lambda body: _with_parts(json.loads(body)).to_json())
        db.create_function("by_console", 1, _by_console)
        _run(db, _FROM_FORMAT_2)
    db.execute(f"PRAGMA user_version={FORMAT}")


def _create_tables(db: sqlite3.Connection) -> None:
    _run(db, files(__package__).joinpath("schema.sql").read_text(encoding="utf-8"))


def _from_format_1(db: sqlite3.Connection) -> None:
    for table in _FORMAT_1_TABLES:
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    db.execute("DROP INDEX IF EXISTS turns_by_scope")
    _create_tables(db)
    db.create_function("is_anycast", 1, lambda body: json.loads(body)["asker"]["anycast"])
    db.create_function("as_request", 2, _as_request)
    db.create_function("as_reply", 1, _as_reply)
    db.create_function("as_talk", 4, _as_talk)
    _run(db, _FROM_FORMAT_1)
    for table in _FORMAT_1_TABLES:
        db.execute(f"DROP TABLE old_{table}")


def _with_parts(old: dict[str, Any]) -> Reply:
    return Reply.model_validate(old | {"version": 3, "parts": (Text(text=old["text"]),)})


def _by_console(body: str) -> str:
    request = Request.from_json(body)
    return request.but(asker=request.asker.but(route=ByConsole())).to_json()


def _run(db: sqlite3.Connection, script: str) -> None:
    """Run a script one statement at a time, since `executescript` would commit."""
    statement = ""
    for line in script.splitlines(keepends=True):
        if sqlite3.complete_statement(statement := statement + line):
            db.execute(statement)
            statement = ""


def _as_request(body: str, at: float) -> str:
    old = json.loads(body)
    scope, text = ScopeId.parse(old["scope"]), old["text"]
    return Request(
        asker=_asker(old["asker"]),
        parts=(Text(text=text) if old["command"] else StoredModelInput(text=text),),
        sent_at=None if old["live"] else old["sent_at"],
        scope=scope,
        command=old["command"],
        hops=int((scope.origin or "0")[0]),
        size=len(text),
        received_at=at,
    ).to_json()


def _as_reply(body: str) -> str:
    old = json.loads(body)
    askers = tuple(map(_asker, old.pop("askers")))
    return _with_parts(old | {"to": askers[-1].sender.principal, "askers": askers}).to_json()


def _as_talk(key: str, principal: str, text: str | None, at: float) -> str | None:
    if text is None:
        return None
    asker = ReplyAddress(
        key=key, sender=Author(principal=principal, name=""), route=ByMessage(id="")
    )
    return Incoming(asker=asker, parts=(StoredModelInput(text=text),), sent_at=at).to_json()


def _asker(old: dict[str, Any]) -> ReplyAddress:
    # Format 1 did not keep an anycast's role, and nothing needs it.
    role = "" if old["anycast"] else None
    return ReplyAddress(
        key=old["key"],
        sender=Author(principal=old["principal"], name=old["name"], is_agent=old["is_agent"]),
        route=ByMessage(
            id=old["id"], context_id=old["context_id"], channel=old["channel"], role=role
        ),
    )
