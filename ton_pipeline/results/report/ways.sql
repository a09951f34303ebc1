WITH own AS (
    SELECT s.*, format_rate, e.arm AS named, e.baseline FROM arm_stats s JOIN experiments e USING (experiment)
    JOIN (
        SELECT experiment, arm, split, mode, avg(format_ok::INT) AS format_rate FROM final_predictions GROUP BY ALL
    ) f USING (experiment, split, mode)
    WHERE experiment = $experiment AND f.arm = s.arm
), chosen AS (
    SELECT arm AS judged_arm, split FROM own WHERE arm = coalesce($arm, arm)
    ORDER BY arm = named DESC, split = 'test' DESC, split = 'validation', arm, split LIMIT 1
), ways AS (
    FROM own JOIN chosen USING (split)
), yardstick AS (
    SELECT arm AS baseline_arm, mode AS baseline_mode FROM ways
    WHERE if(arm = judged_arm, mode = 'think', arm = baseline AND mode = 'auto') ORDER BY mode LIMIT 1
)
SELECT * EXCLUDE (named, baseline), arm = judged_arm AS judged, arm = baseline_arm AND mode = baseline_mode AS is_baseline
FROM (FROM ways LEFT JOIN yardstick ON true)
LEFT JOIN (SELECT * EXCLUDE (n, accuracy) FROM verdicts) USING (experiment, split, arm, mode, baseline_arm, baseline_mode)
ORDER BY judged DESC, arm, mode
