WITH sorted AS (
    SELECT *, CASE
        WHEN correct AND skipped THEN 'good skip'
        WHEN correct AND NOT skip_correct THEN 'good thought'
    END AS sort
    FROM mode_outcomes
    WHERE experiment = $experiment AND arm = $arm AND seed = $seed AND split = $split AND "checkpoint" = $checkpoint
), written AS (
    SELECT experiment, arm, seed, "checkpoint", example_id, map(list(mode), list(completion)) AS completions
    FROM predictions SEMI JOIN sorted USING (experiment, arm, seed, "checkpoint", example_id) GROUP BY ALL
)
SELECT sort, count(*) OVER (PARTITION BY sort) AS total, completions, question, images
FROM sorted JOIN written USING (experiment, arm, seed, "checkpoint", example_id)
JOIN (SELECT experiment, example_id, question, images FROM examples) USING (experiment, example_id)
WHERE sort IS NOT NULL
QUALIFY row_number() OVER (PARTITION BY sort ORDER BY example_id) <= 3
ORDER BY example_id
