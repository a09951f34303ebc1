-- What the verdicts resample. An example counts once, with its mean over the seeds.
SELECT experiment, split, arm, mode, list(hits ORDER BY image_hash) AS hits, list(asked ORDER BY image_hash) AS asked
FROM (
    SELECT experiment, split, arm, mode, image_hash,
        count(DISTINCT example_id) AS asked, sum(correct::INT) / count(DISTINCT seed) AS hits
    FROM final_predictions JOIN (SELECT experiment, example_id, image_hash FROM examples) USING (experiment, example_id)
    GROUP BY ALL
)
GROUP BY ALL ORDER BY experiment, split, arm, mode
