-- Skip where p_skip is above the threshold. Lowering it past an example swaps its forced thought for its forced skip.
-- Each threshold lies midway between two examples' p_skip.
CREATE VIEW dial AS
WITH swaps AS (
    SELECT experiment, arm, seed, "checkpoint", split, held_out_p_skip AS p_skip,
        count(*) AS asked, count(correct) AS golds, sum((think_correct IS TRUE)::INT) AS hits,
        sum(think_tokens) AS tokens,
        sum((skip_correct IS TRUE)::INT - (think_correct IS TRUE)::INT) AS more_hits,
        sum(skip_tokens - think_tokens) AS more_tokens
    FROM mode_outcomes WHERE held_out_p_skip IS NOT NULL GROUP BY ALL
)
SELECT experiment, arm, seed, "checkpoint", split,
    coalesce((p_skip + lead(p_skip) OVER falling) / 2, 0) AS threshold,
    sum(asked) OVER falling / sum(asked) OVER run AS skip_rate,
    (sum(hits) OVER run + sum(more_hits) OVER falling) / nullif(sum(golds) OVER run, 0) AS accuracy,
    (sum(tokens) OVER run + sum(more_tokens) OVER falling) / sum(asked) OVER run AS mean_tokens
FROM swaps
WINDOW run AS (PARTITION BY experiment, arm, seed, "checkpoint", split), falling AS (run ORDER BY p_skip DESC)
UNION ALL
SELECT experiment, arm, seed, "checkpoint", split, 1, 0, sum(hits) / nullif(sum(golds), 0), sum(tokens) / sum(asked)
FROM swaps GROUP BY experiment, arm, seed, "checkpoint", split;

-- The export's default threshold, which takes a gold for every example. It is the cheapest on validation that saves
-- tokens against the model's own choice, and stays within the arm's max_loss of the better of that and the baseline.
-- There is none if no threshold does, or if that one loses more on another held-out split.
-- With a budget it is the most accurate within the budget, or else the cheapest, and `met` is false.
CREATE VIEW thresholds AS
WITH limits AS (
    SELECT experiment, o.arm, seed, "checkpoint", split, token_budget, avg(completion_tokens) AS own_tokens,
        greatest(avg(correct::INT), any_value(b.accuracy)) - any_value(max_loss) - 1e-9 AS least_accuracy
    FROM mode_outcomes o JOIN arms USING (experiment, arm)
    JOIN (SELECT experiment, token_budget FROM experiments) USING (experiment)
    LEFT JOIN (SELECT experiment, split, accuracy FROM baseline_stats) b USING (experiment, split)
    GROUP BY ALL HAVING count(correct) = count(*)
), candidates AS (
    SELECT *, token_budget IS NOT NULL AS has_budget,
        if(has_budget, mean_tokens <= token_budget, accuracy >= least_accuracy AND mean_tokens < own_tokens) AS met
    FROM dial JOIN limits USING (experiment, arm, seed, "checkpoint", split) WHERE split = 'validation'
), chosen AS (
    SELECT experiment, arm, seed, "checkpoint", threshold, met, has_budget FROM candidates WHERE met OR has_budget
    QUALIFY row_number() OVER (
        PARTITION BY experiment, arm, seed, "checkpoint"
        ORDER BY met DESC, if(has_budget AND met, accuracy, 0) DESC, mean_tokens, threshold
    ) = 1
), applied AS (
    SELECT experiment, arm, seed, "checkpoint", split, threshold, met, has_budget,
        count(*) AS n,
        avg((held_out_p_skip > threshold)::INT) AS skip_rate,
        avg(if(held_out_p_skip > threshold, skip_correct, think_correct)::INT) AS accuracy,
        avg(if(held_out_p_skip > threshold, skip_tokens, think_tokens)) AS mean_tokens
    FROM mode_outcomes JOIN chosen USING (experiment, arm, seed, "checkpoint") GROUP BY ALL
)
SELECT applied.* EXCLUDE (has_budget)
FROM applied LEFT JOIN limits USING (experiment, arm, seed, "checkpoint", split)
QUALIFY has_budget OR bool_and(split = 'train' OR accuracy >= least_accuracy) OVER (
    PARTITION BY experiment, arm, seed, "checkpoint"
)
ORDER BY experiment, arm, seed, "checkpoint", split;
