BEGIN TRANSACTION;
CREATE TABLE context (
    scope  TEXT NOT NULL,
    key    TEXT NOT NULL,
    at     REAL NOT NULL,
    sender TEXT NOT NULL,
    text   TEXT, -- Null once the model has read it. The row stays, so that a copy is known.
    PRIMARY KEY (scope, key)
);
INSERT INTO "context" VALUES('channel:general','k',1700000000.0,'local.ada','Talk.');
CREATE TABLE cursors (pattern TEXT PRIMARY KEY, sequence INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "cursors" VALUES('general',7);
CREATE TABLE outbox (
    place INTEGER PRIMARY KEY AUTOINCREMENT,
    at    REAL NOT NULL,
    sent  INTEGER NOT NULL DEFAULT 0, -- Characters of the text that the broker has stored.
    body  TEXT NOT NULL
);
INSERT INTO "outbox" VALUES(1,1700000000.0,0,'{"askers": [{"key": "answered", "id": "answered", "principal": "local.ada", "name": "ada", "channel": null, "context_id": null, "is_agent": false, "anycast": false}], "type": "answer", "text": "Done.", "outcome": "completed", "nonce": ""}');
CREATE TABLE inbox (lifecycle_uid TEXT, read_to REAL NOT NULL);
INSERT INTO "inbox" VALUES('uid',5.0);
CREATE TABLE peer (name TEXT NOT NULL, principal TEXT NOT NULL);
INSERT INTO "peer" VALUES('codex','local.codex');
CREATE TABLE requests (
    arrival INTEGER PRIMARY KEY,
    key     TEXT NOT NULL UNIQUE,
    scope   TEXT NOT NULL,
    at      REAL NOT NULL,
    body    TEXT,
    batch   TEXT,
    past    TEXT, -- What became of that batch, where it is known.
    told    INTEGER NOT NULL DEFAULT 0,
    parked  INTEGER NOT NULL DEFAULT 0, -- An anycast that has gone back to the broker.
    outcome TEXT,
    done_at REAL
);
INSERT INTO "requests" VALUES(1,'answered','dm:local.ada',1700000000.0,NULL,NULL,NULL,0,0,'completed',NULL);
INSERT INTO "requests" VALUES(2,'open','dm:local.ada',1700000000.0,'{"scope": "dm:local.ada", "asker": {"key": "open", "id": "open", "principal": "local.ada", "name": "ada", "channel": null, "context_id": null, "is_agent": false, "anycast": false}, "text": "[DM from ada] Work.", "command": null, "sent_at": 1700000000.0, "live": false}','batch',NULL,0,0,NULL,NULL);
CREATE TABLE scopes (
    name            TEXT PRIMARY KEY,
    thread          TEXT,
    cwd             TEXT,
    has_history     INTEGER NOT NULL DEFAULT 0,
    instructions    TEXT,
    tools           TEXT,
    chosen_model    TEXT,
    model           TEXT,
    turns           INTEGER NOT NULL DEFAULT 0,
    tokens          INTEGER NOT NULL DEFAULT 0,
    thread_tokens   INTEGER NOT NULL DEFAULT 0,
    has_scratch     INTEGER NOT NULL DEFAULT 0,
    last_active     REAL NOT NULL DEFAULT 0,
    cancelled_at    REAL NOT NULL DEFAULT 0,
    cancel_untold   INTEGER NOT NULL DEFAULT 0,
    idle_turns      INTEGER NOT NULL DEFAULT 0,
    paused          INTEGER NOT NULL DEFAULT 0,
    heard_at        REAL NOT NULL DEFAULT 0
) WITHOUT ROWID;
INSERT INTO "scopes" VALUES('dm:local.ada','thread',NULL,0,NULL,NULL,NULL,NULL,0,0,0,0,1700000000.0,0.0,0,0,0,0.0);
CREATE TABLE sent (
    key       TEXT PRIMARY KEY,
    at        REAL NOT NULL,
    scope     TEXT NOT NULL,
    addressee TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "sent" VALUES('sent',1700000000.0,'dm:local.ada','local.bot');
CREATE TABLE turns (scope TEXT NOT NULL, at REAL NOT NULL);
CREATE INDEX open_requests ON requests (scope) WHERE outcome IS NULL AND NOT parked;
CREATE INDEX turns_by_scope ON turns (scope, at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('outbox',1);
COMMIT;
PRAGMA user_version=1;
