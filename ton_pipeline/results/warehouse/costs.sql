-- Each arm's last checkpoint.
CREATE VIEW final_predictions AS
SELECT * FROM predictions
QUALIFY dense_rank() OVER (PARTITION BY experiment, arm ORDER BY checkpoint_order("checkpoint") DESC) = 1;

-- A 95th percentile of fewer than 20 requests would be only the slowest one.
CREATE VIEW arm_stats AS
WITH last AS (
    FROM held_out_predictions
    QUALIFY dense_rank() OVER (PARTITION BY experiment, arm ORDER BY checkpoint_order("checkpoint") DESC) = 1
), timed AS (
    SELECT experiment, arm, split, mode,
        median(seconds) AS latency_p50, if(count(*) >= 20, quantile_cont(seconds, 0.95), NULL) AS latency_p95,
        avg(seconds) AS latency_mean, count(*) AS timed
    FROM latencies GROUP BY ALL
), counted AS (
    SELECT experiment, arm, "checkpoint", split, mode,
        count(DISTINCT seed) AS seeds,
        count(DISTINCT example_id) AS n,
        avg(correct::INT) AS accuracy,
        avg(skipped::INT) AS skip_rate,
        avg(thought_tokens) AS mean_thought_tokens,
        avg(completion_tokens) AS mean_tokens,
        avg(prompt_tokens + completion_tokens) AS mean_total_tokens,
        count(DISTINCT example_id) FILTER (correct IS NOT NULL) AS golds,
        avg(agrees::INT) AS agreement,
        avg((stopped IS TRUE)::INT) AS stop_rate,
        avg(format_ok::INT) AS format_rate
    FROM last GROUP BY ALL
)
SELECT * EXCLUDE (golds, agreement, stop_rate, format_rate), golds, agreement, stop_rate, format_rate
FROM counted LEFT JOIN timed USING (experiment, arm, split, mode) ORDER BY experiment, split, arm, mode;
