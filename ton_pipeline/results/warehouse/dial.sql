-- Skip where p_skip is above the threshold. Lowering it past an example swaps its forced thought for its forced skip.
-- Each threshold lies midway between two examples' p_skip.
CREATE VIEW dial AS
WITH swaps AS (
    SELECT experiment, arm, seed, "checkpoint", split, held_out_p_skip AS p_skip,
        count(*) AS asked, sum(think_correct::INT) AS hits, sum(think_tokens) AS tokens,
        sum(skip_correct::INT - think_correct::INT) AS more_hits, sum(skip_tokens - think_tokens) AS more_tokens
    FROM mode_outcomes WHERE held_out_p_skip IS NOT NULL GROUP BY ALL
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

-- With a budget, the most accurate threshold within it, or the cheapest if none is. Otherwise the cheapest within the
-- margin of the baseline, or the most accurate if none is. Without a baseline, the model forced to think stands in.
CREATE VIEW thresholds AS
WITH validated AS (
    SELECT dial.*, coalesce(baseline.accuracy, arg_min(dial.accuracy, skip_rate) OVER run) AS target
    FROM dial LEFT JOIN baseline_stats baseline USING (experiment, split) WHERE split = 'validation'
    WINDOW run AS (PARTITION BY experiment, dial.arm, seed, "checkpoint")
), candidates AS (
    SELECT validated.*, token_budget IS NOT NULL AS has_budget,
        if(has_budget, mean_tokens <= token_budget, accuracy + 1e-9 >= target - margin) AS met,
        (has_budget AND met) OR (NOT has_budget AND NOT met) AS accuracy_decides
    FROM validated JOIN experiments USING (experiment)
), chosen AS (
    SELECT experiment, arm, seed, "checkpoint", threshold, met FROM candidates
    QUALIFY row_number() OVER (
        PARTITION BY experiment, arm, seed, "checkpoint"
        ORDER BY met DESC, if(accuracy_decides, accuracy, 0) DESC, mean_tokens, threshold
    ) = 1
)
SELECT experiment, arm, seed, "checkpoint", split, threshold, met,
    count(*) AS n,
    avg((held_out_p_skip > threshold)::INT) AS skip_rate,
    avg(if(held_out_p_skip > threshold, skip_correct, think_correct)::INT) AS accuracy,
    avg(if(held_out_p_skip > threshold, skip_tokens, think_tokens)) AS mean_tokens
FROM mode_outcomes JOIN chosen USING (experiment, arm, seed, "checkpoint") GROUP BY ALL ORDER BY ALL;
