-- The choice was fitted on the examples of `choices`, so the edited model's own p_skip is in-sample there.
CREATE VIEW mode_outcomes AS
SELECT experiment, arm, seed, "checkpoint", split, example_id,
    chosen.p_skip, chosen.skipped, chosen.correct, chosen.completion_tokens,
    thinking.correct AS think_correct, thinking.completion_tokens AS think_tokens,
    skipping.correct AS skip_correct, skipping.completion_tokens AS skip_tokens,
    coalesce(if("checkpoint" IN ('grpo', 'choice'), choices.p_skip, NULL), chosen.p_skip) AS held_out_p_skip
FROM (FROM held_out_predictions WHERE mode = 'auto') chosen
JOIN (FROM predictions WHERE mode = 'think') thinking USING (experiment, arm, seed, "checkpoint", split, example_id)
JOIN (FROM predictions WHERE mode = 'skip') skipping USING (experiment, arm, seed, "checkpoint", split, example_id)
LEFT JOIN choices USING (experiment, arm, seed, example_id);

-- After a blank think block there is more text than any answer of the experiment would need.
CREATE VIEW leaks AS
WITH longest AS (SELECT experiment, max(length(answer)) AS characters FROM examples GROUP BY ALL)
SELECT experiment, arm, seed, "checkpoint", split, mode, example_id, completion
FROM predictions JOIN longest USING (experiment)
WHERE regexp_matches(completion, '^\s*<think>\s*</think>')
    AND length(regexp_replace(completion, '\s*</?(think|answer|action)>\s*', '', 'g')) > characters + 8;

-- Random routing is worked out for each seed at that seed's skip rate. `influence` is an example's first-order effect
-- on the lift, which includes its effect on that rate. Summed by group, it gives the lift's variance.
-- A skip saves the tokens of the model's own forced thought. What remains of the saving against the baseline comes
-- from the length of the thoughts.
CREATE VIEW routing_stats AS
WITH outcomes AS (
    SELECT o.*, e.group_id, l.example_id IS NOT NULL AS leaked,
        skip_correct::INT - think_correct::INT AS edge,
        avg(skipped::INT) OVER run AS rate,
        avg(skip_correct::INT - think_correct::INT) OVER run AS mean_edge
    FROM mode_outcomes o JOIN example_groups e USING (experiment, example_id)
    LEFT JOIN (FROM leaks WHERE mode = 'auto') l USING (experiment, arm, seed, "checkpoint", split, example_id)
    WHERE correct IS NOT NULL
    WINDOW run AS (PARTITION BY experiment, arm, seed, "checkpoint", split)
), lifted AS (
    SELECT *, correct::INT - think_correct::INT - rate * edge - mean_edge * (skipped::INT - rate) AS influence
    FROM outcomes
), totals AS (
    SELECT experiment, arm, "checkpoint", split,
        count(DISTINCT seed) AS seeds,
        count(DISTINCT example_id) AS n,
        avg((think_correct AND skip_correct)::INT) AS both_right,
        avg((think_correct AND NOT skip_correct)::INT) AS only_think,
        avg((skip_correct AND NOT think_correct)::INT) AS only_skip,
        avg((NOT think_correct AND NOT skip_correct)::INT) AS neither,
        avg(skipped::INT) AS skip_rate,
        avg(correct::INT) AS accuracy,
        avg(think_correct::INT) AS think_accuracy,
        avg(skip_correct::INT) AS skip_accuracy,
        avg(think_correct::INT + rate * edge) AS random_accuracy,
        avg((think_correct OR skip_correct)::INT) - avg(correct::INT) AS oracle_gap,
        count(*) FILTER (leaked) / nullif(count(*) FILTER (leaked OR skipped), 0) AS leak_rate,
        avg(influence) AS lift
    FROM lifted GROUP BY ALL
), by_group AS (
    SELECT experiment, arm, "checkpoint", split, group_id, sum(influence - lift) AS excess, count(*) AS asked
    FROM lifted JOIN totals USING (experiment, arm, "checkpoint", split) GROUP BY ALL
), spread AS (
    SELECT experiment, arm, "checkpoint", split,
        1.96 * sqrt(sum(excess * excess) * count(*) / nullif(count(*) - 1, 0)) / sum(asked) AS reach
    FROM by_group GROUP BY ALL
), skips AS (
    SELECT *, think_tokens - completion_tokens AS saved,
        CASE WHEN NOT skipped THEN 'thought' WHEN correct THEN 'right' WHEN think_correct THEN 'lost'
            WHEN NOT think_correct THEN 'wrong anyway' ELSE 'no gold' END AS outcome
    FROM mode_outcomes
), savings AS (
    SELECT experiment, s.arm, "checkpoint", split,
        avg((outcome = 'right')::INT) AS skipped_right,
        avg((outcome = 'wrong anyway')::INT) AS skipped_wrong_anyway,
        avg((outcome = 'lost')::INT) AS skipped_lost,
        avg(if(outcome = 'right', saved, 0)) AS saved_right,
        avg(if(outcome = 'wrong anyway', saved, 0)) AS saved_wrong_anyway,
        avg(if(outcome = 'lost', saved, 0)) AS saved_lost,
        avg(baseline.mean_tokens - if(skipped, think_tokens, completion_tokens)) AS saved_by_length
    FROM skips s LEFT JOIN baseline_stats baseline USING (experiment, split) GROUP BY ALL
)
SELECT totals.*, lift - reach AS lift_low, lift + reach AS lift_high,
    savings.* EXCLUDE (experiment, arm, "checkpoint", split)
FROM totals JOIN spread USING (experiment, arm, "checkpoint", split)
JOIN savings USING (experiment, arm, "checkpoint", split) ORDER BY ALL;

CREATE VIEW slice_stats AS
WITH own AS (
    SELECT COLUMNS(* EXCLUDE (question, answer, thought, image_hash, images, source_row, source_image))::TEXT FROM examples
), slices AS (
    FROM own UNPIVOT (value FOR column_name IN (COLUMNS(* EXCLUDE (experiment, example_id, split))))
)
SELECT experiment, arm, "checkpoint", split, mode, column_name, value,
    count(DISTINCT example_id) AS n,
    avg(skipped::INT) AS skip_rate,
    avg(correct::INT) AS accuracy,
    avg(completion_tokens) AS mean_tokens,
    avg(agrees::INT) AS agreement,
    avg((stopped IS TRUE)::INT) AS stop_rate
FROM held_out_predictions JOIN slices USING (experiment, example_id, split) GROUP BY ALL ORDER BY ALL;
