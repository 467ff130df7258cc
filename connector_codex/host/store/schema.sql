-- Format 1. Times are seconds since the epoch.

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

-- Open while `outcome` is null. Then its reply is in the outbox, until `done_at` is set.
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
CREATE INDEX open_requests ON requests (scope) WHERE outcome IS NULL AND NOT parked;

CREATE TABLE outbox (
    place INTEGER PRIMARY KEY AUTOINCREMENT,
    at    REAL NOT NULL,
    sent  INTEGER NOT NULL DEFAULT 0, -- Characters of the text that the broker has stored.
    body  TEXT NOT NULL
);

-- Channel talk and late answers, for a scope's next input.
CREATE TABLE context (
    scope  TEXT NOT NULL,
    key    TEXT NOT NULL,
    at     REAL NOT NULL,
    sender TEXT NOT NULL,
    text   TEXT, -- Null once read or crowded out. The row stays, so that a copy is known.
    PRIMARY KEY (scope, key)
);

-- What the model sent with a tool, so that answers find their way back.
CREATE TABLE sent (
    key       TEXT PRIMARY KEY,
    at        REAL NOT NULL,
    scope     TEXT NOT NULL,
    addressee TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE turns (scope TEXT NOT NULL, at REAL NOT NULL);
CREATE INDEX turns_by_scope ON turns (scope, at);

-- The stream sequence up to which each channel pattern has been read.
CREATE TABLE cursors (pattern TEXT PRIMARY KEY, sequence INTEGER NOT NULL) WITHOUT ROWID;

-- One row: when the broker stored the last DM that was taken, or else when the inbox began.
CREATE TABLE inbox (lifecycle_uid TEXT, read_to REAL NOT NULL);

CREATE TABLE peer (name TEXT NOT NULL, principal TEXT NOT NULL);
