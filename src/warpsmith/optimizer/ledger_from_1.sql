-- Turns a ledger of version 1 into one of version 2, and changes no value in it. ledger.py defines the two functions.

DROP VIEW scores;
DROP VIEW standing;

ALTER TABLE attempts ADD parent INTEGER REFERENCES attempts;
ALTER TABLE attempts ADD kernel TEXT NOT NULL DEFAULT '';
ALTER TABLE attempts ADD code TEXT NOT NULL DEFAULT '';
ALTER TABLE attempts ADD binary TEXT NOT NULL DEFAULT '';
ALTER TABLE attempts ADD same_as INTEGER REFERENCES attempts;
ALTER TABLE attempts ADD cost REAL NOT NULL DEFAULT 0;
ALTER TABLE verdicts ADD low REAL;
ALTER TABLE verdicts ADD high REAL;
ALTER TABLE verdicts ADD finding TEXT NOT NULL DEFAULT '';

UPDATE attempts
SET (kernel, code) = (SELECT kernel_key(json), code_key(json, defines) FROM solutions WHERE digest = solution);

$schema

-- Each problem's winner still leads, after the attempts that led before it. None of them fought a duel, so none has a
-- gain. A faster attempt that was judged only once is left to challenge the winner.
INSERT INTO duels (challenger, won)
WITH passed AS (
  SELECT number, problem, speedup, confirmed,
    max(speedup) OVER (PARTITION BY problem ORDER BY number ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS record
  FROM standing WHERE status = 'PASSED'
), winners AS (
  SELECT number, problem, speedup, row_number() OVER (PARTITION BY problem ORDER BY speedup DESC, number) AS place
  FROM passed WHERE confirmed
)
SELECT passed.number, 1
FROM passed JOIN winners ON winners.problem = passed.problem AND place = 1
WHERE passed.number = winners.number OR (passed.speedup > coalesce(record, 0) AND passed.speedup < winners.speedup)
ORDER BY passed.number;
