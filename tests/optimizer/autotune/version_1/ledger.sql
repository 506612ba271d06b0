PRAGMA application_id = 1466004080;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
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
INSERT INTO "attempts" VALUES(1,1,'search','tune','tiles.py rows=1 team=1 warps=8 depth=1 staged=True teams=1 resident=0','214f646175f7eafd7ea480a332bc687e','{"rows": 1, "team": 1, "warps": 8, "depth": 1, "staged": true, "teams": 1, "resident": 0}',0);
INSERT INTO "attempts" VALUES(2,1,'search','tune','tiles.py rows=2 team=1 warps=12 depth=1 staged=True teams=4 resident=2','214f646175f7eafd7ea480a332bc687e','{"rows": 2, "team": 1, "warps": 12, "depth": 1, "staged": true, "teams": 4, "resident": 2}',0);
INSERT INTO "attempts" VALUES(3,1,'search','tune','tiles.py rows=1 team=1 warps=8 depth=1 staged=False teams=1 resident=0','214f646175f7eafd7ea480a332bc687e','{"rows": 1, "team": 1, "warps": 8, "depth": 1, "staged": false, "teams": 1, "resident": 0}',0);
INSERT INTO "attempts" VALUES(4,1,'search','tune','tiles.py rows=2 team=1 warps=8 depth=1 staged=True teams=1 resident=0','214f646175f7eafd7ea480a332bc687e','{"rows": 2, "team": 1, "warps": 8, "depth": 1, "staged": true, "teams": 1, "resident": 0}',0);
INSERT INTO "attempts" VALUES(5,1,'search','tune','tiles.py rows=1 team=2 warps=8 depth=1 staged=True teams=1 resident=0','214f646175f7eafd7ea480a332bc687e','{"rows": 1, "team": 2, "warps": 8, "depth": 1, "staged": true, "teams": 1, "resident": 0}',0);
INSERT INTO "attempts" VALUES(6,1,'search','tune','tiles.py rows=1 team=1 warps=4 depth=1 staged=False teams=1 resident=0','214f646175f7eafd7ea480a332bc687e','{"rows": 1, "team": 1, "warps": 4, "depth": 1, "staged": false, "teams": 1, "resident": 0}',0);
INSERT INTO "attempts" VALUES(7,1,'search','tune','tiles.py rows=1 team=2 warps=4 depth=1 staged=False teams=1 resident=0','214f646175f7eafd7ea480a332bc687e','{"rows": 1, "team": 2, "warps": 4, "depth": 1, "staged": false, "teams": 1, "resident": 0}',0);
INSERT INTO "attempts" VALUES(8,1,'search','tune','tiles.py rows=1 team=1 warps=4 depth=1 staged=False teams=2 resident=0','214f646175f7eafd7ea480a332bc687e','{"rows": 1, "team": 1, "warps": 4, "depth": 1, "staged": false, "teams": 2, "resident": 0}',0);
INSERT INTO "attempts" VALUES(9,1,'search','tune','tiles.py rows=1 team=1 warps=4 depth=1 staged=True teams=1 resident=0','214f646175f7eafd7ea480a332bc687e','{"rows": 1, "team": 1, "warps": 4, "depth": 1, "staged": true, "teams": 1, "resident": 0}',0);
INSERT INTO "attempts" VALUES(10,1,'search','tune','tiles.py rows=8 team=2 warps=4 depth=1 staged=False teams=1 resident=2','214f646175f7eafd7ea480a332bc687e','{"rows": 8, "team": 2, "warps": 4, "depth": 1, "staged": false, "teams": 1, "resident": 2}',0);
INSERT INTO "attempts" VALUES(11,1,'search','tune','tiles.py rows=1 team=2 warps=8 depth=1 staged=False teams=1 resident=0','214f646175f7eafd7ea480a332bc687e','{"rows": 1, "team": 2, "warps": 8, "depth": 1, "staged": false, "teams": 1, "resident": 0}',0);
INSERT INTO "attempts" VALUES(12,1,'search','tune','tiles.py rows=2 team=1 warps=4 depth=1 staged=False teams=1 resident=0','214f646175f7eafd7ea480a332bc687e','{"rows": 2, "team": 1, "warps": 4, "depth": 1, "staged": false, "teams": 1, "resident": 0}',0);
CREATE TABLE clock (seconds REAL NOT NULL);
INSERT INTO "clock" VALUES(5.21226938000040718179e-01);
CREATE TABLE events (time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP, source TEXT NOT NULL, message TEXT NOT NULL);
INSERT INTO "events" VALUES('2026-12-29 23:34:47','job','the budget is spent; to carry on, raise it in the plan');
INSERT INTO "events" VALUES('2026-12-29 23:34:47','warp_linear-Dense-bf16-24x256-plain','has new tiles, 1.200× as fast');
CREATE TABLE problems (id INTEGER PRIMARY KEY, name TEXT NOT NULL, identity TEXT NOT NULL, UNIQUE (name, identity));
INSERT INTO "problems" VALUES(1,'warp_linear-Dense-bf16-24x256-plain','f8e543f9a6f7333be6e5c442ba174cd1');
CREATE TABLE remarks (
  attempt INTEGER NOT NULL,
  again INTEGER NOT NULL,
  reason TEXT NOT NULL,
  notes TEXT NOT NULL,  -- a JSON list
  hardware TEXT NOT NULL,
  log TEXT NOT NULL,
  PRIMARY KEY (attempt, again)
);
INSERT INTO "remarks" VALUES(1,0,'','[]','','');
INSERT INTO "remarks" VALUES(2,0,'','[]','','');
INSERT INTO "remarks" VALUES(3,0,'','[]','','');
INSERT INTO "remarks" VALUES(4,0,'','[]','','');
INSERT INTO "remarks" VALUES(5,0,'','[]','','');
INSERT INTO "remarks" VALUES(6,0,'','[]','','');
INSERT INTO "remarks" VALUES(7,0,'','[]','','');
INSERT INTO "remarks" VALUES(8,0,'','[]','','');
INSERT INTO "remarks" VALUES(9,0,'','[]','','');
INSERT INTO "remarks" VALUES(10,0,'','[]','','');
INSERT INTO "remarks" VALUES(11,0,'','[]','','');
INSERT INTO "remarks" VALUES(12,0,'','[]','','');
INSERT INTO "remarks" VALUES(6,1,'','[]','','');
CREATE TABLE solutions (digest TEXT PRIMARY KEY, json TEXT NOT NULL);
INSERT INTO "solutions" VALUES('214f646175f7eafd7ea480a332bc687e','{"name":"tiles","definition":"unknown","author":"unknown","spec":{"languages":["pytorch"],"target_hardware":["LOCAL"],"entry_point":"tiles.py::run","dependencies":[],"destination_passing_style":false},"sources":[{"path":"tiles.py","content":"from warpsmith.optimizer.library.problem import in_tiles\n\nrows = 1  # knob: 1, 2, 3, 4, 8, 20\nteam = 1  # knob: 1, 2, 4, 8, 12\nwarps = 8  # knob: 4, 8, 12, 16\ndepth = 1  # knob: 1, 2, 3, 4, 12\nstaged = True  # knob: False, True\nteams = 1  # knob: 1, 2, 4\nresident = 0  # knob: 0, 2, 3\n\nrun = in_tiles(''warp_linear'', ''Dense<bf16> 24x256 plain'', dict(rows=rows, team=team, warps=warps, depth=depth, staged=staged, teams=teams, resident=resident), {})\n"}]}');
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
INSERT INTO "verdicts" VALUES(1,0,'PASSED',1.0,1.0,NULL,NULL,0.0,'2026-12-29 23:34:47');
INSERT INTO "verdicts" VALUES(2,0,'PASSED',1.0,1.0,NULL,NULL,0.0,'2026-12-29 23:34:47');
INSERT INTO "verdicts" VALUES(3,0,'PASSED',1.0,1.0,NULL,NULL,0.0,'2026-12-29 23:34:47');
INSERT INTO "verdicts" VALUES(4,0,'PASSED',1.0,1.0,NULL,NULL,0.0,'2026-12-29 23:34:47');
INSERT INTO "verdicts" VALUES(5,0,'PASSED',1.0,1.0,NULL,NULL,0.0,'2026-12-29 23:34:47');
INSERT INTO "verdicts" VALUES(6,0,'PASSED',8.3333333333333337034e-01,1.2,NULL,NULL,0.0,'2026-12-29 23:34:47');
INSERT INTO "verdicts" VALUES(6,1,'PASSED',8.3333333333333337034e-01,1.2,NULL,NULL,0.0,'2026-12-29 23:34:47');
INSERT INTO "verdicts" VALUES(7,0,'PASSED',8.3333333333333337034e-01,1.2,NULL,NULL,0.0,'2026-12-29 23:34:47');
INSERT INTO "verdicts" VALUES(8,0,'PASSED',8.3333333333333337034e-01,1.2,NULL,NULL,0.0,'2026-12-29 23:34:47');
INSERT INTO "verdicts" VALUES(9,0,'PASSED',8.3333333333333337034e-01,1.2,NULL,NULL,0.0,'2026-12-29 23:34:47');
INSERT INTO "verdicts" VALUES(10,0,'PASSED',8.3333333333333337034e-01,1.2,NULL,NULL,0.0,'2026-12-29 23:34:47');
INSERT INTO "verdicts" VALUES(11,0,'PASSED',1.0,1.0,NULL,NULL,0.0,'2026-12-29 23:34:47');
INSERT INTO "verdicts" VALUES(12,0,'PASSED',8.3333333333333337034e-01,1.2,NULL,NULL,0.0,'2026-12-29 23:34:47');
CREATE INDEX attempts_by_problem ON attempts (problem);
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
COMMIT;
