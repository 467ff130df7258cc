-- A journal as release 0.2.0 wrote it: a half-sent answer, a line of the operator's, two commands.
BEGIN TRANSACTION;
CREATE TABLE attempts (
    key      TEXT PRIMARY KEY REFERENCES requests (key) ON DELETE CASCADE,
    batch    TEXT,
    thread   TEXT,
    past     TEXT NOT NULL,
    failures INTEGER NOT NULL,
    deaths   INTEGER NOT NULL,
    told     INTEGER NOT NULL,
    rung     TEXT NOT NULL,
    task     TEXT
) WITHOUT ROWID;
CREATE TABLE background (
    scope    TEXT NOT NULL,
    key      TEXT NOT NULL,
    at       REAL NOT NULL,
    heard_at REAL NOT NULL,
    body     TEXT,
    PRIMARY KEY (scope, key)
);
CREATE TABLE cancels (scope TEXT PRIMARY KEY, at REAL NOT NULL) WITHOUT ROWID;
CREATE TABLE cursors (
    pattern  TEXT PRIMARY KEY,
    sequence INTEGER NOT NULL,
    as_of    REAL
) WITHOUT ROWID;
CREATE TABLE entries (
    id   INTEGER PRIMARY KEY,
    turn INTEGER NOT NULL,
    kind TEXT NOT NULL,
    text TEXT NOT NULL,
    who  TEXT
);
CREATE TABLE health (scope TEXT PRIMARY KEY, body TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE inbox (lifecycle_uid TEXT, read_to REAL NOT NULL);
CREATE TABLE loops (
    scope      TEXT PRIMARY KEY,
    idle_turns INTEGER NOT NULL,
    paused     INTEGER NOT NULL,
    heard_at   REAL NOT NULL
) WITHOUT ROWID;
CREATE TABLE outbox (
    place INTEGER PRIMARY KEY AUTOINCREMENT,
    at    REAL NOT NULL,
    sent  INTEGER NOT NULL DEFAULT 0,
    body  TEXT NOT NULL
);
INSERT INTO "outbox" VALUES(1,1700000000.0,7,'{"version": 2, "to": "local.ada", "askers": [{"key": "answered", "sender": {"principal": "local.ada", "name": "ada", "role": null, "is_agent": false}, "route": {"kind": "message", "id": "odd \ud800", "context_id": null, "channel": null, "role": null}, "conversation": null, "interest": null}], "type": "answer", "text": "Hello, w\u00f6rld.", "outcome": "completed", "changed_files": false, "summary": null, "lasts": false, "nonce": ""}');
CREATE TABLE outcomes (
    place   INTEGER PRIMARY KEY,
    key     TEXT NOT NULL UNIQUE,
    outcome TEXT NOT NULL,
    done_at REAL
);
INSERT INTO "outcomes" VALUES(1,'answered','completed',NULL);
CREATE TABLE parked (
    key TEXT PRIMARY KEY REFERENCES requests (key) ON DELETE CASCADE,
    at  REAL NOT NULL
) WITHOUT ROWID;
CREATE TABLE peer (name TEXT NOT NULL, principal TEXT NOT NULL);
CREATE TABLE requests (
    arrival INTEGER PRIMARY KEY AUTOINCREMENT,
    key     TEXT NOT NULL UNIQUE,
    scope   TEXT NOT NULL,
    anycast INTEGER NOT NULL,
    body    TEXT NOT NULL
);
INSERT INTO "requests" VALUES(2,'typed','dm:local.ada',0,'{"version": 2, "asker": {"key": "typed", "sender": {"principal": "operator", "name": "the operator", "role": null, "is_agent": false}, "route": {"kind": "message", "id": "", "context_id": null, "channel": null, "role": null}, "conversation": null, "interest": null}, "parts": [{"kind": "text", "text": "Mind the tests."}], "mentions_us": false, "sent_at": null, "scope": {"kind": "dm", "name": "local.ada", "origin": null}, "command": null, "hops": 0, "size": 15, "received_at": 1700000000.0, "has_schema": false}');
INSERT INTO "requests" VALUES(3,'commit','dm:local.ada',0,'{"version": 2, "asker": {"key": "commit", "sender": {"principal": "local.ada", "name": "ada", "role": null, "is_agent": false}, "route": {"kind": "message", "id": "commit", "context_id": null, "channel": null, "role": null}, "conversation": null, "interest": null}, "parts": [{"kind": "text", "text": "-m Fix"}], "mentions_us": false, "sent_at": null, "scope": {"kind": "dm", "name": "local.ada", "origin": null}, "command": "commit", "hops": 0, "size": 6, "received_at": 1700000000.0, "has_schema": false}');
INSERT INTO "requests" VALUES(4,'diff','dm:local.ada',0,'{"version": 2, "asker": {"key": "diff", "sender": {"principal": "local.ada", "name": "ada", "role": null, "is_agent": false}, "route": {"kind": "message", "id": "diff", "context_id": null, "channel": null, "role": null}, "conversation": null, "interest": null}, "parts": [{"kind": "text", "text": "--stat"}], "mentions_us": false, "sent_at": null, "scope": {"kind": "dm", "name": "local.ada", "origin": null}, "command": "diff", "hops": 0, "size": 6, "received_at": 1700000000.0, "has_schema": false}');
CREATE TABLE sent (
    key       TEXT PRIMARY KEY,
    at        REAL NOT NULL,
    scope     TEXT NOT NULL,
    addressee TEXT NOT NULL,
    awaited   INTEGER
) WITHOUT ROWID;
CREATE TABLE spending (
    day       INTEGER NOT NULL,
    payer     TEXT NOT NULL,
    principal TEXT NOT NULL,
    turn      INTEGER NOT NULL,
    name      TEXT NOT NULL,
    tokens    INTEGER NOT NULL,
    PRIMARY KEY (day, payer, principal, turn)
) WITHOUT ROWID;
CREATE TABLE threads (
    scope         TEXT PRIMARY KEY,
    id            TEXT,
    cwd           TEXT,
    has_history   INTEGER NOT NULL,
    instructions  TEXT,
    tools         TEXT,
    chosen_model  TEXT,
    model         TEXT,
    tokens        INTEGER,
    cancel_untold INTEGER NOT NULL,
    last_active   REAL NOT NULL,
    context       INTEGER NOT NULL,
    reverts       INTEGER NOT NULL,
    rollout       TEXT,
    rollout_size  INTEGER NOT NULL,
    effort        TEXT
) WITHOUT ROWID;
CREATE TABLE turns (
    id      INTEGER PRIMARY KEY,
    scope   TEXT NOT NULL,
    at      REAL NOT NULL,
    charged TEXT,
    senders TEXT NOT NULL DEFAULT '[]',
    model   TEXT,
    turns   INTEGER NOT NULL DEFAULT 1,
    tokens  INTEGER NOT NULL DEFAULT 0,
    outcome TEXT,
    codex_id     TEXT,
    count_before INTEGER
);
CREATE TABLE upkeep (at REAL NOT NULL);
CREATE TABLE uploads (
    upload  TEXT NOT NULL,
    start   INTEGER NOT NULL,
    sender  TEXT NOT NULL,
    at      REAL NOT NULL,
    request TEXT REFERENCES requests (key) ON DELETE CASCADE,
    content BLOB NOT NULL,
    PRIMARY KEY (upload, start)
);
CREATE INDEX requests_by_scope ON requests (scope);
CREATE INDEX uploads_by_request ON uploads (request);
CREATE TRIGGER closing AFTER INSERT ON outcomes BEGIN DELETE FROM requests WHERE key = NEW.key; END;
CREATE INDEX turns_by_scope ON turns (scope);
CREATE INDEX turns_by_hour ON turns (charged, at) WHERE charged NOTNULL;
CREATE INDEX running_turns ON turns (scope) WHERE outcome IS NULL;
CREATE INDEX entries_by_turn ON entries (turn, kind);
CREATE INDEX background_by_date ON background (scope, at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('requests',4);
INSERT INTO "sqlite_sequence" VALUES('outbox',1);
COMMIT;
PRAGMA user_version=2;
