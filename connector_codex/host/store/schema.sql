-- Format 3. Times are seconds since the epoch. A `body` is a record of request.py, as JSON.
-- Each table is written by the one class that is named above it.

-- Requests. A row is here until its request has an outcome.
CREATE TABLE requests (
    arrival INTEGER PRIMARY KEY AUTOINCREMENT,
    key     TEXT NOT NULL UNIQUE,
    scope   TEXT NOT NULL,
    anycast INTEGER NOT NULL,
    body    TEXT NOT NULL
);
CREATE INDEX requests_by_scope ON requests (scope);

-- Attempts.
CREATE TABLE attempts (
    key      TEXT PRIMARY KEY REFERENCES requests (key) ON DELETE CASCADE,
    batch    TEXT,
    thread   TEXT,
    past     TEXT NOT NULL,
    failures INTEGER NOT NULL,
    deaths   INTEGER NOT NULL,
    told     INTEGER NOT NULL,
    rung     TEXT NOT NULL,
    task     TEXT -- What a command has left for the model to do.
) WITHOUT ROWID;

-- Uploads. The pieces of attachments. `request` is null until the one that they belong to has come.
CREATE TABLE uploads (
    upload  TEXT NOT NULL,
    start   INTEGER NOT NULL,
    sender  TEXT NOT NULL,
    at      REAL NOT NULL,
    request TEXT REFERENCES requests (key) ON DELETE CASCADE,
    content BLOB NOT NULL,
    PRIMARY KEY (upload, start)
);
CREATE INDEX uploads_by_request ON uploads (request);

-- ParkedAnycasts. Anycasts that have gone back to the broker, and that another peer may be doing.
CREATE TABLE parked (
    key TEXT PRIMARY KEY REFERENCES requests (key) ON DELETE CASCADE,
    at  REAL NOT NULL
) WITHOUT ROWID;

-- Outcomes. Until `done_at` is set, the request's reply is in the outbox.
CREATE TABLE outcomes (
    place   INTEGER PRIMARY KEY,
    key     TEXT NOT NULL UNIQUE,
    outcome TEXT NOT NULL,
    done_at REAL
);
CREATE TRIGGER closing AFTER INSERT ON outcomes BEGIN DELETE FROM requests WHERE key = NEW.key; END;

-- Outcomes.
CREATE TABLE outbox (
    place INTEGER PRIMARY KEY AUTOINCREMENT,
    at    REAL NOT NULL,
    sent  INTEGER NOT NULL DEFAULT 0, -- Characters of the text that the broker has stored.
    body  TEXT NOT NULL
);

-- ReplyFiles. The bytes of the files that replies in the outbox name.
CREATE TABLE reply_files (sha256 TEXT NOT NULL UNIQUE, content BLOB NOT NULL);

-- Threads.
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

-- RepairStates. A row, as JSON, only for a thread that is being repaired.
CREATE TABLE health (scope TEXT PRIMARY KEY, body TEXT NOT NULL) WITHOUT ROWID;

-- CancelTimes. When the broker stored each scope's last one.
CREATE TABLE cancels (scope TEXT PRIMARY KEY, at REAL NOT NULL) WITHOUT ROWID;

-- LoopCounts.
CREATE TABLE loops (
    scope      TEXT PRIMARY KEY,
    idle_turns INTEGER NOT NULL,
    paused     INTEGER NOT NULL,
    heard_at   REAL NOT NULL
) WITHOUT ROWID;

-- TurnLedger. A row for each turn. Format 1 kept only a scope's totals, which are one row with no date.
CREATE TABLE turns (
    id      INTEGER PRIMARY KEY,
    scope   TEXT NOT NULL,
    at      REAL NOT NULL,
    charged TEXT, -- The scope against whose hourly limit it counts, if it does.
    senders TEXT NOT NULL DEFAULT '[]',
    model   TEXT,
    turns   INTEGER NOT NULL DEFAULT 1,
    tokens  INTEGER NOT NULL DEFAULT 0,
    outcome TEXT,
    codex_id     TEXT,
    count_before INTEGER -- Codex's count of the thread's tokens, to which a revert takes it back.
);
CREATE INDEX turns_by_scope ON turns (scope);
CREATE INDEX turns_by_hour ON turns (charged, at) WHERE charged NOTNULL;
CREATE INDEX running_turns ON turns (scope) WHERE outcome IS NULL;

-- TurnLedger. Each sender's share of a turn's tokens, on each day of UTC since the epoch.
CREATE TABLE spending (
    day       INTEGER NOT NULL,
    payer     TEXT NOT NULL,
    principal TEXT NOT NULL,
    turn      INTEGER NOT NULL,
    name      TEXT NOT NULL,
    tokens    INTEGER NOT NULL,
    -- The parts of `tokens`, which format 2 did not keep.
    input     INTEGER NOT NULL DEFAULT 0,
    cached    INTEGER NOT NULL DEFAULT 0,
    output    INTEGER NOT NULL DEFAULT 0,
    estimated INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (day, payer, principal, turn)
) WITHOUT ROWID;

-- TurnHistory. What each turn read, did and answered, until it is pruned.
CREATE TABLE entries (
    id   INTEGER PRIMARY KEY,
    turn INTEGER NOT NULL,
    kind TEXT NOT NULL,
    text TEXT NOT NULL,
    who  TEXT
);
CREATE INDEX entries_by_turn ON entries (turn, kind);

-- Background. Channel talk and late answers, for a scope's next input.
CREATE TABLE background (
    scope    TEXT NOT NULL,
    key      TEXT NOT NULL,
    at       REAL NOT NULL, -- When it was said.
    heard_at REAL NOT NULL, -- By our own clock.
    body     TEXT, -- Null once read or crowded out. The row stays, so that a copy is known.
    PRIMARY KEY (scope, key)
);
CREATE INDEX background_by_date ON background (scope, at);

-- SentMessages. What the model sent with a tool, so that answers find their way back.
CREATE TABLE sent (
    key       TEXT PRIMARY KEY,
    at        REAL NOT NULL,
    scope     TEXT NOT NULL,
    addressee TEXT NOT NULL,
    awaited   INTEGER -- Only for a question of `cotal_ask`: whether its answer is still to come.
) WITHOUT ROWID;

-- Pulls. The pull requests that the peer has opened, as records of pulls.py.
CREATE TABLE pulls (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    repository TEXT NOT NULL,
    ended_at   REAL,
    body       TEXT NOT NULL
);

-- Pulls. The comments and failed checks that have become requests, or never will.
CREATE TABLE pull_items (
    pull INTEGER NOT NULL REFERENCES pulls (id) ON DELETE CASCADE,
    item TEXT NOT NULL,
    PRIMARY KEY (pull, item)
) WITHOUT ROWID;

-- ReadPositions. The stream sequence up to which each channel pattern has been read.
CREATE TABLE cursors (
    pattern  TEXT PRIMARY KEY,
    sequence INTEGER NOT NULL,
    as_of    REAL -- When the broker had stored its last post. Format 1 did not note it.
) WITHOUT ROWID;

-- ReadPositions. One row: when the broker stored the last DM that was taken, or when the inbox began.
CREATE TABLE inbox (lifecycle_uid TEXT, read_to REAL NOT NULL);

-- ReadPositions. One row: who the peer was when it last joined.
CREATE TABLE peer (name TEXT NOT NULL, principal TEXT NOT NULL);

-- JournalPruner. One row: when the last round of clean-up ended.
CREATE TABLE upkeep (at REAL NOT NULL);
