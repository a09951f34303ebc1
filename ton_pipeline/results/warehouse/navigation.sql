-- Examples of the aitz source carry episode columns. Without any, these views are empty.
CREATE VIEW navigation_steps AS
SELECT p.experiment, p.arm, p.seed, p."checkpoint", p.split, p.mode, e.domain, e.episode,
    try_cast(e.episode_step AS INTEGER) AS episode_step, try_cast(e.episode_length AS INTEGER) AS episode_length,
    p.correct_type, p.correct, p.correct_paper, p.skipped, p.completion_tokens
FROM predictions p
JOIN (
    SELECT * FROM examples UNION ALL BY NAME
    SELECT NULL AS domain, NULL AS episode, NULL AS episode_step, NULL AS episode_length WHERE false
) e USING (experiment, example_id)
WHERE e.episode IS NOT NULL AND p.correct_type IS NOT NULL;

-- An episode that a limit or a reject left incomplete counts for the steps' figures only.
CREATE VIEW navigation_stats AS
WITH episodes AS (
    SELECT experiment, arm, seed, "checkpoint", split, mode, domain, episode,
        count(*) AS steps,
        count(*) = max(episode_length) AS whole,
        count_if(correct_type) AS right_types,
        count_if(correct) AS exact,
        count_if(correct_paper) AS exact_paper,
        count_if(skipped) AS skips,
        coalesce(min(episode_step) FILTER (NOT correct), max(episode_length)) / max(episode_length) AS progress,
        sum(completion_tokens) AS tokens
    FROM navigation_steps GROUP BY ALL
)
SELECT experiment, arm, seed, "checkpoint", split, mode, domain,
    sum(steps)::BIGINT AS n,
    sum(right_types) / sum(steps) AS type_accuracy,
    sum(exact) / sum(steps) AS accuracy,
    sum(exact_paper) / sum(steps) AS accuracy_paper,
    sum(skips) / sum(steps) AS skip_rate,
    count_if(whole)::BIGINT AS episodes,
    avg((exact = steps)::INT) FILTER (whole) AS episode_success,
    avg(progress) FILTER (whole) AS goal_progress,
    avg(tokens) FILTER (whole) AS tokens_per_task
FROM episodes GROUP BY ALL ORDER BY ALL;
