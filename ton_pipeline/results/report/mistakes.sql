-- The wrong replies of the first seed, each with what the forced modes replied. Those that another mode gets right lead.
WITH own AS (
    FROM predictions WHERE experiment = $experiment AND arm = $arm AND split = $split AND "checkpoint" = $checkpoint
    QUALIFY seed = min(seed) OVER ()
), others AS (
    SELECT example_id, bool_or(correct AND mode = 'think') AS think_correct,
        bool_or(correct AND mode = 'skip') AS skip_correct, map(list(mode), list(completion)) AS completions
    FROM own GROUP BY ALL
), asked AS (
    -- In a struct, the user's own columns cannot be mistaken for ours.
    SELECT example_id, struct_pack(*COLUMNS(*)) AS example FROM examples WHERE experiment = $experiment
)
SELECT seed, example_id, predicted_answer, completion, completions, think_correct, skip_correct, example,
    CASE WHEN truncated THEN 'It was cut off' WHEN NOT format_ok AND mode <> 'direct' THEN 'It broke the format'
        WHEN skipped THEN 'It skipped' ELSE 'It thought' END AS reply,
    count(*) OVER () AS total
FROM own JOIN others USING (example_id) JOIN asked USING (example_id)
WHERE mode = $mode AND NOT correct
ORDER BY think_correct OR skip_correct DESC, example_id LIMIT $most
