BEGIN TRANSACTION;
CREATE TABLE context (
    scope  TEXT NOT NULL,
    key    TEXT NOT NULL,
    at     REAL NOT NULL,
    sender TEXT NOT NULL,
    text   TEXT, -- Null once read or crowded out. The row stays, so that a copy is known.
    PRIMARY KEY (scope, key)
);
INSERT INTO "context" VALUES('channel:general','684ff21aa4eb3d19b98ca87659b00eef',1.79876053912160873415e+09,'local.aac3c3dae706307d','[#general bob] The seal has escaped.');
CREATE TABLE cursors (pattern TEXT PRIMARY KEY, sequence INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "cursors" VALUES('general',0);
CREATE TABLE inbox (lifecycle_uid TEXT, read_to REAL NOT NULL);
INSERT INTO "inbox" VALUES('fef58f7cc0f1ee251f5683b83ec24d5e',1.79876053913189196589e+09);
CREATE TABLE outbox (
    place INTEGER PRIMARY KEY AUTOINCREMENT,
    at    REAL NOT NULL,
    sent  INTEGER NOT NULL DEFAULT 0, -- Characters of the text that the broker has stored.
    body  TEXT NOT NULL
);
INSERT INTO "outbox" VALUES(4,1.79876053996935534478e+09,0,'{"askers": [{"key": "ded6c95a4a9239a1a56f3a4f8a4cd17e", "id": "a8ac2402-f6c7-4cb5-b413-8ddd568ab22d", "principal": "local.aac3c3dae706307d", "name": "bob", "channel": null, "context_id": null, "is_agent": false, "anycast": false}], "type": "answer", "text": "Unsent.", "outcome": "completed", "nonce": ""}');
CREATE TABLE peer (name TEXT NOT NULL, principal TEXT NOT NULL);
INSERT INTO "peer" VALUES('codex','local.e2587bf83c9a23ea');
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
INSERT INTO "requests" VALUES(1,'e6f4cf8fb5f69e5b1d34e906cb992220','dm:local.e305f71450a5aeed',1.79876053746321916577e+09,NULL,'e7c2dcc906a64d25a74d8ae1f8cc081f-0',NULL,0,0,'completed',1.79876053837005090707e+09);
INSERT INTO "requests" VALUES(2,'4e937cbcb091396c2c1d1c3f2a5ce1e9','dm:local.e305f71450a5aeed',1.79876053837057137485e+09,NULL,NULL,NULL,0,0,'completed',1.79876053868500685685e+09);
INSERT INTO "requests" VALUES(3,'7128ff2ac8e4f7e1d8b210466d35d90c','dm:local.e305f71450a5aeed',1.79876053869165015213e+09,NULL,'e7c2dcc906a64d25a74d8ae1f8cc081f-1',NULL,0,0,'completed',1.79876053911705064769e+09);
INSERT INTO "requests" VALUES(4,'6777f69629a8245ab79b4b31e32e1ad2','dm:local.e305f71450a5aeed',1.79876053912787246705e+09,'{"scope": "dm:local.e305f71450a5aeed", "asker": {"key": "6777f69629a8245ab79b4b31e32e1ad2", "id": "219f58af-ddeb-47d2-b308-ddd10c29d862", "principal": "local.e305f71450a5aeed", "name": "alice", "channel": null, "context_id": null, "is_agent": false, "anycast": false}, "text": "[DM from alice] Go on.", "command": null, "sent_at": 1798760539.1255012, "live": false}','e7c2dcc906a64d25a74d8ae1f8cc081f-2',NULL,0,0,NULL,NULL);
INSERT INTO "requests" VALUES(5,'ded6c95a4a9239a1a56f3a4f8a4cd17e','dm:local.aac3c3dae706307d',1798760539.13651,NULL,'7e72479f6cdb4f3b8e48861adf571062-0',NULL,0,0,'completed',NULL);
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
INSERT INTO "scopes" VALUES('dm:local.aac3c3dae706307d','01a2ce7b-a4a3-7fb1-9303-52a3bffaeab6','/example/state0/checkouts/dm-local-aac3c3dae706307d-80b3252b3e32580b/work',1,'37792c0f3ba17e4c','d94ace712d5fe88cd93816edf63f3cee',NULL,'gpt-5.5',1,110,110,1,1798760539.78837,0.0,0,0,0,0.0);
INSERT INTO "scopes" VALUES('dm:local.e305f71450a5aeed','01a2ce7b-9df0-76c1-8549-87b5ca4b98a8','/example/state0/checkouts/dm-local-e305f71450a5aeed-62e20c7ae25852f9/work',1,'37792c0f3ba17e4c','d94ace712d5fe88cd93816edf63f3cee',NULL,'gpt-5.5',3,440,440,1,1.79876053928727459903e+09,0.0,0,0,0,0.0);
CREATE TABLE sent (
    key       TEXT PRIMARY KEY,
    at        REAL NOT NULL,
    scope     TEXT NOT NULL,
    addressee TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE turns (scope TEXT NOT NULL, at REAL NOT NULL);
INSERT INTO "turns" VALUES('dm:local.e305f71450a5aeed',1.79876053746398973463e+09);
INSERT INTO "turns" VALUES('dm:local.e305f71450a5aeed',1.79876053869225716597e+09);
INSERT INTO "turns" VALUES('dm:local.e305f71450a5aeed',1.79876053912844943998e+09);
INSERT INTO "turns" VALUES('dm:local.aac3c3dae706307d',1798760539.13844);
CREATE INDEX open_requests ON requests (scope) WHERE outcome IS NULL AND NOT parked;
CREATE INDEX turns_by_scope ON turns (scope, at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('outbox',4);
COMMIT;
PRAGMA user_version=1;
