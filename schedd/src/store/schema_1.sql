-- An `ad` is JSON. A job's, in the queue or the history, has only what differs from its cluster's.
CREATE TABLE counters (last_cluster INTEGER NOT NULL);
INSERT INTO counters VALUES (0);

CREATE TABLE clusters (id INTEGER PRIMARY KEY, size INTEGER NOT NULL, ad TEXT NOT NULL);

CREATE TABLE jobs (
    cluster INTEGER NOT NULL,
    proc INTEGER NOT NULL,
    ad TEXT NOT NULL,
    PRIMARY KEY (cluster, proc)
) WITHOUT ROWID;

CREATE TABLE history (
    position INTEGER PRIMARY KEY,
    cluster INTEGER NOT NULL,
    proc INTEGER NOT NULL,
    owner TEXT NOT NULL,
    ad TEXT NOT NULL
);
CREATE INDEX history_by_cluster ON history (cluster);
CREATE INDEX history_by_job ON history (cluster, proc);
CREATE INDEX history_by_owner ON history (owner);

-- A claim's terms are large and fixed, and its run small and changing.
CREATE TABLE claims (id INTEGER PRIMARY KEY, terms TEXT NOT NULL);
CREATE TABLE runs (claim INTEGER PRIMARY KEY, run TEXT NOT NULL);
CREATE TABLE closed_claims (id INTEGER PRIMARY KEY, ticket_expires INTEGER NOT NULL);

-- Event log records that may not be in their logs yet.
CREATE TABLE appends (id INTEGER PRIMARY KEY, log BLOB NOT NULL, start INTEGER NOT NULL, text BLOB NOT NULL);
