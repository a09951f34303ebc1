-- The published values are those of Wang et al., arXiv 2505.16854. Ours are NULL until their recipe has run.
CREATE VIEW paper_table2 AS
WITH published (place, task, method, part, arm, "checkpoint", accuracy, minutes, length) AS (VALUES
    (1, 'CLEVR 3B', 'Baseline', 'clevr-3b', 'ton', 'base', 0.640, NULL, 306),
    (2, 'CLEVR 3B', 'GRPO', 'clevr-3b', 'vanilla-grpo', 'grpo', 0.935, 104, 227),
    (3, 'CLEVR 3B', 'TON', 'clevr-3b', 'ton', 'grpo', 0.985, 57, 28),
    (4, 'GeoQA 3B', 'Baseline', 'geoqa-3b', 'ton', 'base', 0.36, NULL, 924),
    (5, 'GeoQA 3B', 'GRPO', 'geoqa-3b', 'vanilla-grpo', 'grpo', 0.37, 170, 272),
    (6, 'GeoQA 3B', 'TON', 'geoqa-3b', 'ton', 'grpo', 0.51, 124, 96),
    (7, 'GeoQA 7B', 'Baseline', 'geoqa-7b', 'ton', 'base', 0.38, NULL, 939),
    (8, 'GeoQA 7B', 'GRPO', 'geoqa-7b', 'vanilla-grpo', 'grpo', 0.44, 184, 1069),
    (9, 'GeoQA 7B', 'TON', 'geoqa-7b', 'ton', 'grpo', 0.61, 154, 112)
), tested AS (
    SELECT experiment, arm, "checkpoint",
        avg(accuracy) FILTER (split = 'test') AS accuracy,
        avg(accuracy_paper) FILTER (split = 'test') AS accuracy_paper,
        avg(accuracy_paper) FILTER (split = 'train') AS accuracy_paper_train,
        avg(mean_tokens) FILTER (split = 'test') AS test_tokens
    FROM skip_stats WHERE mode = 'auto' GROUP BY ALL
), steps AS (
    SELECT *, step > 0.9 * max(step) OVER (PARTITION BY experiment, arm, seed) AS late
    FROM training_steps WHERE stage = 'grpo'
), trained AS (
    SELECT experiment, arm, stage AS "checkpoint",
        sum(seconds) / 60 / count(DISTINCT seed) AS minutes, avg(mean_tokens) FILTER (late) AS tokens
    FROM steps GROUP BY ALL
)
SELECT task, method,
    published.accuracy::DOUBLE AS published_accuracy, tested.accuracy, accuracy_paper, accuracy_paper_train,
    published.minutes AS published_minutes, trained.minutes AS grpo_minutes,
    length AS published_length, coalesce(trained.tokens, test_tokens) AS final_tokens
FROM (SELECT *, 'paper-table2-' || part AS experiment FROM published) AS published
LEFT JOIN tested USING (experiment, arm, "checkpoint")
LEFT JOIN trained USING (experiment, arm, "checkpoint")
ORDER BY place;

CREATE VIEW paper_table3 AS
WITH published (place, model, method, arm, "checkpoint", types, exacts, length) AS (VALUES
    (1, '3b', 'Baseline', 'ton', 'base', [.01, .01, .01, .01], [0, 0, 0, 0], 2132),
    (2, '3b', 'SFT without thoughts', 'no-think', 'sft', [.39, .44, .54, .47], [.11, .12, .19, .17], 742),
    (3, '3b', 'SFT with thoughts', 'all-thoughts', 'sft', [.67, .53, .56, .58], [.12, .17, .13, .14], 3572),
    (4, '3b', 'GRPO', 'all-thoughts', 'grpo', [.74, .72, .70, .81], [.60, .57, .50, .65], 3664),
    (5, '3b', 'TON', 'ton', 'grpo', [.74, .74, .72, .78], [.60, .56, .50, .64], 922),
    (6, '7b', 'Baseline', 'ton', 'base', [.28, .26, .33, .39], [.14, .10, .13, .16], 3304),
    (7, '7b', 'GRPO', 'all-thoughts', 'grpo', [.64, .73, .60, .62], [.22, .32, .15, .23], 3272),
    (8, '7b', 'TON', 'ton', 'grpo', [.74, .62, .68, .73], [.54, .23, .47, .55], 908)
), domains (number, domain) AS (VALUES (1, 'general'), (2, 'google_apps'), (3, 'web_shopping'), (4, 'install')
), tested AS (
    SELECT experiment, arm, "checkpoint", domain::TEXT AS domain, avg(type_accuracy) AS type_accuracy,
        avg(accuracy) AS accuracy, avg(accuracy_paper) AS accuracy_paper, avg(tokens_per_task) AS tokens_per_task
    FROM navigation_stats WHERE mode = 'auto' AND split NOT IN ('train', 'validation') GROUP BY ALL
), trained AS (
    SELECT experiment, arm, stage AS "checkpoint", sum(seconds) / 60 / count(DISTINCT seed) AS grpo_minutes
    FROM training_steps WHERE stage = 'grpo' GROUP BY ALL
)
SELECT upper(model) AS model, method, domain,
    types[number]::DOUBLE AS published_type_accuracy, type_accuracy,
    exacts[number]::DOUBLE AS published_accuracy, accuracy, accuracy_paper,
    length AS published_length, tokens_per_task, grpo_minutes
FROM (SELECT *, 'paper-table3-' || model AS experiment FROM published, domains) AS published
LEFT JOIN tested USING (experiment, arm, "checkpoint", domain)
LEFT JOIN trained USING (experiment, arm, "checkpoint")
ORDER BY place, number;
