-- Version 1 of the ledger. Rows are only ever added, but for the clock's. Times are UTC.

-- A problem whose files, baseline or rules change gets a new row, since its old figures no longer compare.
CREATE TABLE problems (id INTEGER PRIMARY KEY, name TEXT NOT NULL, identity TEXT NOT NULL, UNIQUE (name, identity));

CREATE TABLE solutions (digest TEXT PRIMARY KEY, json TEXT NOT NULL);

CREATE TABLE attempts (
  number INTEGER PRIMARY KEY,
  problem INTEGER NOT NULL REFERENCES problems,
  worker TEXT NOT NULL,
  direction TEXT NOT NULL,
  note TEXT NOT NULL,
  solution TEXT NOT NULL REFERENCES solutions,
  defines TEXT NOT NULL,  -- a JSON object
  tokens INTEGER NOT NULL
);
CREATE INDEX attempts_by_problem ON attempts (problem);

-- Every attempt has one verdict. A contender for first place has a second, with `again` set.
CREATE TABLE verdicts (
  attempt INTEGER NOT NULL REFERENCES attempts,
  again INTEGER NOT NULL,
  status TEXT NOT NULL,
  seconds REAL,
  speedup REAL,
  fraction REAL,
  binding_unit TEXT,
  spread REAL,
  time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
  PRIMARY KEY (attempt, again)
) WITHOUT ROWID;

-- A verdict's text lies apart, so that resuming reads none of it.
CREATE TABLE remarks (
  attempt INTEGER NOT NULL,
  again INTEGER NOT NULL,
  reason TEXT NOT NULL,
  notes TEXT NOT NULL,  -- a JSON list
  hardware TEXT NOT NULL,
  log TEXT NOT NULL,
  PRIMARY KEY (attempt, again)
);

CREATE TABLE events (time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP, source TEXT NOT NULL, message TEXT NOT NULL);

CREATE TABLE clock (seconds REAL NOT NULL);
INSERT INTO clock VALUES (0);

-- Each attempt with the verdict that counts: the worse of its two.
CREATE VIEW standing AS
SELECT attempts.*, worse.*, second.attempt IS NOT NULL AS confirmed
FROM attempts
CROSS JOIN verdicts AS first ON first.attempt = number AND first.again = 0
LEFT JOIN verdicts AS second ON second.attempt = number AND second.again = 1
CROSS JOIN verdicts AS worse
  ON worse.attempt = number AND worse.again = coalesce(second.status != 'PASSED' OR second.speedup < first.speedup, 0);

CREATE VIEW scores AS
SELECT number, problem, worker, direction, note, defines, tokens, status, seconds, speedup, fraction, binding_unit,
  confirmed
FROM standing;
