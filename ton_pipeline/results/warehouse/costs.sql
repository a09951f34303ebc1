-- Each arm's last checkpoint.
CREATE VIEW final_predictions AS
SELECT * FROM predictions
QUALIFY dense_rank() OVER (PARTITION BY experiment, arm ORDER BY checkpoint_order("checkpoint") DESC) = 1;

CREATE VIEW arm_stats AS
WITH timed AS (
    SELECT experiment, arm, split, mode,
        median(seconds) AS latency_p50, quantile_cont(seconds, 0.95) AS latency_p95
    FROM latencies GROUP BY ALL
), counted AS (
    SELECT experiment, arm, "checkpoint", split, mode,
        count(DISTINCT seed) AS seeds,
        count(DISTINCT example_id) AS n,
        avg(correct::INT) AS accuracy,
        avg(skipped::INT) AS skip_rate,
        avg(thought_tokens) AS mean_thought_tokens,
        avg(completion_tokens) AS mean_tokens,
        avg(prompt_tokens + completion_tokens) AS mean_total_tokens
    FROM final_predictions GROUP BY ALL
)
SELECT * FROM counted LEFT JOIN timed USING (experiment, arm, split, mode) ORDER BY experiment, split, arm, mode;
