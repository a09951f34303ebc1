-- Skip where p_skip is above the threshold. Lowering it past an example swaps its forced thought for its forced skip.
-- Each threshold lies midway between two examples' p_skip.
CREATE VIEW dial AS
WITH swaps AS (
    SELECT experiment, arm, seed, "checkpoint", split, p_skip,
        count(*) AS asked, sum(think_correct::INT) AS hits, sum(think_tokens) AS tokens,
        sum(skip_correct::INT - think_correct::INT) AS more_hits, sum(skip_tokens - think_tokens) AS more_tokens
    FROM mode_outcomes WHERE p_skip IS NOT NULL GROUP BY ALL
)
SELECT experiment, arm, seed, "checkpoint", split,
    coalesce((p_skip + lead(p_skip) OVER falling) / 2, 0) AS threshold,
    sum(asked) OVER falling / sum(asked) OVER run AS skip_rate,
    (sum(hits) OVER run + sum(more_hits) OVER falling) / sum(asked) OVER run AS accuracy,
    (sum(tokens) OVER run + sum(more_tokens) OVER falling) / sum(asked) OVER run AS mean_tokens
FROM swaps
WINDOW run AS (PARTITION BY experiment, arm, seed, "checkpoint", split), falling AS (run ORDER BY p_skip DESC)
UNION ALL
SELECT experiment, arm, seed, "checkpoint", split, 1, 0, sum(hits) / sum(asked), sum(tokens) / sum(asked)
FROM swaps GROUP BY experiment, arm, seed, "checkpoint", split;

-- With a budget, the most accurate threshold within it. Otherwise the cheapest within the margin of always thinking.
CREATE VIEW thresholds AS
WITH candidates AS (
    SELECT dial.*, token_budget,
        coalesce(mean_tokens <= token_budget, accuracy + 1e-9 >= arg_min(accuracy, skip_rate) OVER run - margin) AS met
    FROM dial JOIN experiments USING (experiment) WHERE split = 'validation'
    WINDOW run AS (PARTITION BY experiment, dial.arm, seed, "checkpoint")
), chosen AS (
    SELECT experiment, arm, seed, "checkpoint", threshold, met FROM candidates
    QUALIFY row_number() OVER (
        PARTITION BY experiment, arm, seed, "checkpoint"
        ORDER BY met DESC, CASE WHEN met AND token_budget IS NOT NULL THEN accuracy END DESC, mean_tokens, threshold
    ) = 1
)
SELECT experiment, arm, seed, "checkpoint", split, threshold, met,
    count(*) AS n,
    avg((p_skip > threshold)::INT) AS skip_rate,
    avg(if(p_skip > threshold, skip_correct, think_correct)::INT) AS accuracy,
    avg(if(p_skip > threshold, skip_tokens, think_tokens)) AS mean_tokens
FROM mode_outcomes JOIN chosen USING (experiment, arm, seed, "checkpoint") GROUP BY ALL ORDER BY ALL;
