-- One seed's wrong replies, each with what the forced modes replied. Those that another mode gets right lead.
-- Where there is no gold, a reply counts if its answer differs from the baseline's.
WITH own AS (
    FROM held_out_predictions LEFT JOIN baseline_predictions USING (experiment, seed, example_id)
    WHERE experiment = $experiment AND arm = $arm AND seed = $seed AND split = $split AND "checkpoint" = $checkpoint
), others AS (
    SELECT example_id, bool_or(correct AND mode = 'think') AS think_correct,
        bool_or(correct AND mode = 'skip') AS skip_correct, map(list(mode), list(completion)) AS completions
    FROM own GROUP BY ALL
), asked AS (
    -- In a struct, the user's own columns cannot be mistaken for ours.
    SELECT example_id, struct_pack(*COLUMNS(*)) AS example FROM examples WHERE experiment = $experiment
)
SELECT example_id, correct, predicted_answer, baseline_answer, completion,
    completions, think_correct, skip_correct, example,
    CASE WHEN truncated THEN 'It was cut off' WHEN NOT format_ok AND mode <> 'direct' THEN 'It broke the format'
        WHEN skipped THEN 'It skipped' WHEN stopped THEN 'It stopped early' ELSE 'It thought' END AS reply,
    count(*) OVER () AS total, count(correct) OVER () AS wrong
FROM own JOIN others USING (example_id) JOIN asked USING (example_id)
WHERE mode = $mode AND NOT coalesce(correct, agrees)
ORDER BY (think_correct OR skip_correct) IS TRUE DESC, example_id LIMIT $most
