-- What the verdicts resample, under each measure. An example counts once, with its mean over the seeds, and only if
-- training did not see it and every arm and mode has a mark for it.
WITH marks AS (
    SELECT experiment, split, arm, mode, example_id, 'accuracy' AS measure, correct AS hit FROM final_predictions
    UNION ALL
    SELECT experiment, split, arm, mode, example_id, 'agreement', agrees FROM final_predictions
), marked AS (
    FROM marks ANTI JOIN seen_in_training USING (experiment, example_id)
    QUALIFY bool_and(hit IS NOT NULL) OVER (PARTITION BY experiment, measure, example_id)
), by_example AS (
    SELECT experiment, split, measure, arm, mode, example_id, avg(hit::INT) AS hits FROM marked GROUP BY ALL
), by_group AS (
    SELECT experiment, split, measure, arm, mode, group_id, sum(hits) AS hits, count(*) AS asked
    FROM by_example JOIN example_groups USING (experiment, example_id) GROUP BY ALL
)
SELECT experiment, split, measure, arm, mode,
    list(hits ORDER BY group_id) AS hits, list(asked ORDER BY group_id) AS asked
FROM by_group GROUP BY ALL ORDER BY experiment, split, measure, arm, mode
