-- Each arm and mode against the baseline, on one split: the judged arm's that is best held out.
WITH results AS (
    FROM arm_stats WHERE experiment = $experiment
), shown AS (
    SELECT r.arm AS judged_arm, split, e.baseline AS baseline_arm, 'auto' AS baseline_mode
    FROM results r JOIN experiments e USING (experiment) WHERE r.arm = coalesce($arm, r.arm)
    ORDER BY r.arm = e.arm DESC, split = 'test' DESC, split = 'train', split = 'validation', r.arm, split LIMIT 1
)
SELECT *, arm = judged_arm AS is_judged, arm = baseline_arm AND mode = baseline_mode AS is_baseline
FROM results JOIN shown USING (split)
LEFT JOIN (SELECT * EXCLUDE (n, accuracy, agreement), n AS compared FROM verdicts)
USING (experiment, split, arm, mode, baseline_arm, baseline_mode)
ORDER BY is_judged DESC, arm, mode
