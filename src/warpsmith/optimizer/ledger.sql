-- Version 2 of the ledger. Times are UTC.
-- ledger_from_1.sql runs this script on a ledger of version 1, which already has some of the tables.

-- A problem whose files, baseline or rules change gets a new row, since its old figures no longer compare.
CREATE TABLE IF NOT EXISTS problems (
  id INTEGER PRIMARY KEY, name TEXT NOT NULL, identity TEXT NOT NULL, UNIQUE (name, identity)
);

CREATE TABLE IF NOT EXISTS solutions (digest TEXT PRIMARY KEY, json TEXT NOT NULL);

CREATE TABLE IF NOT EXISTS attempts (
  number INTEGER PRIMARY KEY,
  problem INTEGER NOT NULL REFERENCES problems,
  worker TEXT NOT NULL,
  direction TEXT NOT NULL,
  note TEXT NOT NULL,
  solution TEXT NOT NULL REFERENCES solutions,
  defines TEXT NOT NULL,  -- a JSON object
  tokens INTEGER NOT NULL,
  parent INTEGER REFERENCES attempts,  -- the attempt that its worker started from
  kernel TEXT NOT NULL DEFAULT '',  -- a hash of its source, without comments or the values of its knobs
  code TEXT NOT NULL DEFAULT '',  -- the same, with those values
  binary TEXT NOT NULL DEFAULT '',  -- a hash of what was built
  same_as INTEGER REFERENCES attempts,  -- an earlier attempt with that code or binary, whose verdict it copies
  cost REAL NOT NULL DEFAULT 0  -- the seconds that writing and judging it took
);
CREATE INDEX IF NOT EXISTS attempts_by_problem ON attempts (problem);
CREATE INDEX attempts_by_code ON attempts (code);

-- Every attempt has one verdict against the baseline. A leader gets a second, with `again` set.
CREATE TABLE IF NOT EXISTS verdicts (
  attempt INTEGER NOT NULL REFERENCES attempts,
  again INTEGER NOT NULL,
  status TEXT NOT NULL,
  seconds REAL,
  speedup REAL,
  fraction REAL,
  binding_unit TEXT,
  spread REAL,
  time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
  low REAL,  -- the speed-up's 95% interval
  high REAL,
  finding TEXT NOT NULL DEFAULT '',  -- faster, slower, same or inconclusive
  PRIMARY KEY (attempt, again)
) WITHOUT ROWID;

-- A verdict's text lies apart, so that resuming reads none of it.
CREATE TABLE IF NOT EXISTS remarks (
  attempt INTEGER NOT NULL,
  again INTEGER NOT NULL,
  reason TEXT NOT NULL,
  notes TEXT NOT NULL,  -- a JSON list
  hardware TEXT NOT NULL,
  log TEXT NOT NULL,
  PRIMARY KEY (attempt, again)
);

-- A verdict's figures on each workload.
CREATE TABLE workloads (
  attempt INTEGER NOT NULL,
  again INTEGER NOT NULL,
  place INTEGER NOT NULL,  -- among the problem's workloads
  name TEXT NOT NULL,
  status TEXT NOT NULL,
  seconds REAL,
  baseline_seconds REAL,
  speedup REAL,
  low REAL,
  high REAL,
  fraction REAL,
  binding_unit TEXT,
  PRIMARY KEY (attempt, again, place)
) WITHOUT ROWID;

-- A challenger timed against the leader. With no holder, it took the lead unopposed.
CREATE TABLE duels (
  number INTEGER PRIMARY KEY,
  challenger INTEGER NOT NULL REFERENCES attempts,
  holder INTEGER REFERENCES attempts,
  won INTEGER NOT NULL,
  speedup REAL,
  low REAL,
  high REAL,
  finding TEXT NOT NULL DEFAULT '',
  time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
CREATE INDEX duels_by_challenger ON duels (challenger);

-- What agents wrote down for whoever has the problem next.
CREATE TABLE notes (
  problem INTEGER NOT NULL REFERENCES problems, worker TEXT NOT NULL, text TEXT NOT NULL, UNIQUE (problem, text)
);

CREATE TABLE IF NOT EXISTS events (
  time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP, source TEXT NOT NULL, message TEXT NOT NULL
);

CREATE TABLE IF NOT EXISTS clock (seconds REAL NOT NULL);
INSERT INTO clock SELECT 0 WHERE NOT EXISTS (SELECT * FROM clock);

-- Each attempt with the verdict that counts: the worse of its two.
CREATE VIEW standing AS
SELECT attempts.*, worse.*, second.attempt IS NOT NULL AS confirmed
FROM attempts
CROSS JOIN verdicts AS first ON first.attempt = number AND first.again = 0
LEFT JOIN verdicts AS second ON second.attempt = number AND second.again = 1
CROSS JOIN verdicts AS worse
  ON worse.attempt = number AND worse.again = coalesce(second.status != 'PASSED' OR second.speedup < first.speedup, 0);

-- `lead` orders the attempts that have led a problem, and `gain` is how much faster each was than the last.
CREATE VIEW scores AS
SELECT standing.number, problem, worker, direction, note, defines, tokens, status, seconds, standing.speedup, fraction,
  binding_unit, confirmed, parent, kernel, same_as, cost, win.number AS lead, win.speedup AS gain
FROM standing
LEFT JOIN duels AS win ON win.challenger = standing.number AND win.won AND status = 'PASSED';
