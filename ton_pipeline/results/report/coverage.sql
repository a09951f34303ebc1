-- The counts of `Coverage`, for one arm and mode beside its baseline. Each is a mean over the seeds.
WITH replies AS (
    SELECT *, correct IS NULL AND baseline_answer IS NULL AND NOT baseline_truncated AS is_open
    FROM held_out_predictions LEFT JOIN baseline_predictions USING (experiment, seed, example_id)
    WHERE experiment = $experiment AND arm = $arm AND split = $split AND "checkpoint" = $checkpoint AND mode = $mode
), seen AS (
    SELECT count(*) AS seen, (SELECT count(*) FROM examples e WHERE e.experiment = $experiment AND e.split = $split) AS asked
    FROM (SELECT experiment, split, example_id FROM examples) SEMI JOIN seen_in_training USING (experiment, example_id)
    WHERE experiment = $experiment AND split = $split
)
SELECT any_value(asked) AS examples, any_value(seen) AS seen,
    count(*) FILTER (is_open) / count(DISTINCT seed) AS no_short_answer,
    count(*) FILTER (is_open AND (stopped OR (skipped AND NOT baseline_skipped))) / count(DISTINCT seed) AS cut_unchecked,
    count(*) FILTER (elicited) / count(DISTINCT seed) AS elicited,
    count(*) FILTER (baseline_elicited) / count(DISTINCT seed) AS baseline_elicited,
    count(*) FILTER (truncated) / count(DISTINCT seed) AS capped,
    count(*) FILTER (baseline_truncated) / count(DISTINCT seed) AS baseline_capped,
    avg(correct::INT) FILTER (NOT baseline_truncated) AS uncapped_accuracy,
    avg(baseline_correct::INT) FILTER (NOT baseline_truncated) AS uncapped_baseline_accuracy,
    avg(completion_tokens) FILTER (NOT baseline_truncated) AS uncapped_tokens,
    avg(baseline_tokens) FILTER (NOT baseline_truncated) AS uncapped_baseline_tokens
FROM replies, seen
