-- What the verdicts resample. An example counts once, with its mean over the seeds.
SELECT experiment, split, arm, mode, list(hits ORDER BY group_id) AS hits, list(asked ORDER BY group_id) AS asked
FROM (
    SELECT experiment, split, arm, mode, group_id,
        count(DISTINCT example_id) AS asked, sum(correct::INT) / count(DISTINCT seed) AS hits
    FROM final_predictions JOIN example_groups USING (experiment, example_id)
    GROUP BY ALL
)
GROUP BY ALL ORDER BY experiment, split, arm, mode
