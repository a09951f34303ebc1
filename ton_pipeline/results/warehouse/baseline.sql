-- The baseline is an arm's last checkpoint, answering freely.
CREATE VIEW baseline_stats AS
SELECT experiment, s.arm, split, accuracy, mean_tokens
FROM arm_stats s JOIN experiments e USING (experiment) WHERE s.arm = e.baseline AND mode = 'auto';

-- Each seed of the experiment is paired with the baseline's same seed, or with its lowest where it lacks that one.
CREATE VIEW baseline_predictions AS
WITH replies AS (
    SELECT p.* FROM final_predictions p JOIN experiments e USING (experiment) WHERE p.arm = e.baseline AND mode = 'auto'
), pairs AS (
    SELECT experiment, s.seed AS own_seed, coalesce(max(r.seed) FILTER (r.seed = s.seed), min(r.seed)) AS seed
    FROM (SELECT DISTINCT experiment, seed FROM predictions) s
    JOIN (SELECT DISTINCT experiment, seed FROM replies) r USING (experiment) GROUP BY experiment, s.seed
)
SELECT experiment, own_seed AS seed, example_id, completion AS baseline_completion, predicted_answer AS baseline_answer,
    correct AS baseline_correct, completion_tokens AS baseline_tokens, skipped AS baseline_skipped,
    truncated AS baseline_truncated, elicited AS baseline_elicited
FROM replies JOIN pairs USING (experiment, seed);
