-- Format 2. Times are milliseconds since 1970; names and paths are bytes.
CREATE TABLE jobs (
    id         INTEGER PRIMARY KEY,
    name       TEXT NOT NULL,
    source     TEXT NOT NULL,  -- dir, lines, github or tick
    source_key TEXT NOT NULL,  -- the directory, listing or repositories
    location   BLOB,           -- the directory, relative to the state root
    position   INTEGER,        -- in the config last started; NULL if it was not in it
    base       BLOB NOT NULL,  -- where its relative paths start
    spec       TEXT NOT NULL   -- its keys, as JSON
);

CREATE TABLE job_records (
    job    INTEGER PRIMARY KEY,
    record TEXT NOT NULL,      -- JSON
    scan   TEXT NOT NULL       -- JSON
);

CREATE TABLE items (
    seq              INTEGER PRIMARY KEY,
    job              INTEGER NOT NULL,
    is_open          INTEGER NOT NULL,
    state            TEXT NOT NULL,
    changed_at       INTEGER NOT NULL,
    first_run        INTEGER,          -- this and the next bound the search for its runs
    last_run         INTEGER,
    retry_at         INTEGER,
    state_data       INTEGER,          -- the delay if retrying; the cache epoch if succeeded
    attempt_count    INTEGER NOT NULL,
    deferral_count   INTEGER NOT NULL,
    crash_count      INTEGER NOT NULL,
    started_at       INTEGER NOT NULL, -- of this set of attempts
    scheduled_at     INTEGER,
    id               TEXT NOT NULL,
    name             BLOB NOT NULL,
    event            TEXT NOT NULL,
    ordering_key     TEXT,
    input_kind       TEXT NOT NULL,    -- name, payload, claimed or in_place
    input_data       TEXT,             -- defined by the store
    path             BLOB,
    output_directory BLOB,
    reason           TEXT,
    reason_detail    TEXT
);
CREATE INDEX open_items ON items (job, state) WHERE is_open;

-- Separate from items, so that a change of state does not rewrite the payload.
CREATE TABLE payloads (
    item INTEGER PRIMARY KEY,
    json TEXT NOT NULL
);

-- An id is at least the time of its allocation in microseconds, so the primary key serves searches
-- by time. Only runs that start over a minute later, after a queue, need an index entry.
CREATE TABLE runs (
    id              INTEGER PRIMARY KEY,
    job             INTEGER NOT NULL,
    started_at      INTEGER NOT NULL,
    is_crash_exempt INTEGER NOT NULL,
    handle          TEXT,              -- JSON; only until there is an outcome
    outcome         TEXT,              -- NULL until it has ended
    exit_code       INTEGER,
    microseconds    INTEGER,
    summary         TEXT,
    detail          TEXT,              -- NULL if it is only the last line of the output
    items           TEXT NOT NULL,     -- JSON: [[seq, attempt], ...]
    output          TEXT
);
CREATE INDEX late_runs ON runs (started_at) WHERE started_at > id / 1000 + 60000;

-- What sources and stores remember. It does not expire.
CREATE TABLE state (
    job   INTEGER NOT NULL,
    key   BLOB NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (job, key)
) WITHOUT ROWID;

CREATE TABLE hooks (
    job  INTEGER NOT NULL,
    id   INTEGER NOT NULL,
    hook TEXT NOT NULL,        -- JSON
    PRIMARY KEY (job, id)
) WITHOUT ROWID;

-- One row: the highest sequence number at the time when items last expired.
CREATE TABLE counters (last_seq INTEGER NOT NULL);
INSERT INTO counters VALUES (0);
