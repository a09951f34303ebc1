-- Questions of one group, such as those about one image, are not independent. So the Wilson interval takes as its n the number of
-- independent questions that would give the variance seen between groups.
CREATE VIEW skip_stats AS
WITH scored AS (
    SELECT p.*, coalesce(group_id, example_id) AS group_id FROM predictions p LEFT JOIN example_groups USING (experiment, example_id)
), by_group AS (
    SELECT experiment, arm, seed, "checkpoint", split, mode, group_id, count(*) AS asked, count_if(correct) AS hits
    FROM scored GROUP BY ALL
), totals AS (
    SELECT experiment, arm, seed, "checkpoint", split, mode,
        count(*) AS n,
        avg(correct::INT) AS accuracy,
        avg(skipped::INT) AS skip_rate,
        avg(completion_tokens) AS mean_tokens,
        avg(format_ok::INT) AS format_rate,
        avg(correct_paper::INT) AS accuracy_paper,
        avg(truncated::INT) AS truncated_rate,
        avg(p_skip) AS mean_p_skip
    FROM scored GROUP BY ALL
), spread AS (
    SELECT t.*, sum(pow((hits - accuracy * asked) / n, 2)) AS variance, count(*) AS group_count
    FROM totals t JOIN by_group USING (experiment, arm, seed, "checkpoint", split, mode) GROUP BY ALL
), wilson AS (
    SELECT *, 3.8415 / CASE WHEN accuracy IN (0, 1) THEN group_count
        ELSE least(n, accuracy * (1 - accuracy) / nullif(variance, 0)) END AS z2_n
    FROM spread
)
SELECT * EXCLUDE (variance, group_count, z2_n),
    greatest(0, (accuracy + z2_n / 2 - sqrt(z2_n * (accuracy * (1 - accuracy) + z2_n / 4))) / (1 + z2_n)) AS accuracy_low,
    least(1, (accuracy + z2_n / 2 + sqrt(z2_n * (accuracy * (1 - accuracy) + z2_n / 4))) / (1 + z2_n)) AS accuracy_high
FROM wilson
ORDER BY experiment, arm, seed, split, checkpoint_order("checkpoint"), mode;

CREATE VIEW split_overlap AS
WITH shown AS (SELECT experiment, split, example_id, unnest(images) AS image_hash FROM examples)
SELECT experiment, split, image_hash, count(DISTINCT example_id) AS n
FROM shown SEMI JOIN (
    SELECT experiment, image_hash FROM shown WHERE split = 'train' UNION SELECT experiment, image_hash FROM image_copies
) USING (experiment, image_hash)
WHERE split <> 'train'
GROUP BY ALL ORDER BY ALL;
