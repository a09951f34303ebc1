-- Questions of one group, such as those about one image, are not independent. So the Wilson interval takes as its n the number of
-- independent questions that would give the variance seen between groups.
CREATE VIEW skip_stats AS
WITH scored AS (
    SELECT p.*, coalesce(group_id, example_id) AS group_id
    FROM held_out_predictions p LEFT JOIN example_groups USING (experiment, example_id)
), by_group AS (
    SELECT experiment, arm, seed, "checkpoint", split, mode, group_id, count(correct) AS asked, count_if(correct) AS hits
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
        avg(p_skip) AS mean_p_skip,
        count(correct) AS golds,
        avg(agrees::INT) AS agreement,
        avg((stopped IS TRUE)::INT) AS stop_rate
    FROM scored GROUP BY ALL
), spread AS (
    SELECT t.*, sum(pow((hits - accuracy * asked) / golds, 2)) AS variance, count_if(asked > 0) AS group_count
    FROM totals t JOIN by_group USING (experiment, arm, seed, "checkpoint", split, mode) GROUP BY ALL
), wilson AS (
    SELECT *, 3.8415 / CASE WHEN accuracy IN (0, 1) THEN group_count
        ELSE least(golds, accuracy * (1 - accuracy) / nullif(variance, 0)) END AS z2_n,
        (accuracy + z2_n / 2) / (1 + z2_n) AS middle,
        sqrt(z2_n * (accuracy * (1 - accuracy) + z2_n / 4)) / (1 + z2_n) AS reach
    FROM spread
)
SELECT * EXCLUDE (golds, agreement, stop_rate, variance, group_count, z2_n, middle, reach),
    if(golds > 0, greatest(0, middle - reach), NULL) AS accuracy_low,
    if(golds > 0, least(1, middle + reach), NULL) AS accuracy_high,
    golds, agreement, stop_rate
FROM wilson
ORDER BY experiment, arm, seed, split, checkpoint_order("checkpoint"), mode;

CREATE VIEW split_overlap AS
WITH shown AS (SELECT experiment, split, example_id, unnest(images) AS image_hash FROM examples),
trained AS (SELECT experiment, image_hash AS train_image_hash FROM shown WHERE split = 'train')
SELECT experiment, split, image_hash, count(DISTINCT example_id) AS n
FROM shown SEMI JOIN (
    SELECT experiment, train_image_hash AS image_hash FROM trained
    UNION SELECT experiment, image_hash FROM image_copies SEMI JOIN trained USING (experiment, train_image_hash)
) USING (experiment, image_hash)
WHERE split <> 'train'
GROUP BY ALL ORDER BY ALL;
