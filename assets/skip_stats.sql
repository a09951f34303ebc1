-- The table that the UI shows of the warehouse. The rows and columns that matter most come first.
SELECT experiment || '/' || arm AS arm, accuracy, if(golds < n, agreement, NULL) AS agreement, skip_rate,
    nullif(stop_rate, 0) AS stop_rate, mean_tokens, mode, format_rate, "checkpoint", split, seed, n
FROM skip_stats
ORDER BY rank() OVER (PARTITION BY experiment, skip_stats.arm ORDER BY checkpoint_order("checkpoint") DESC),
    mode <> 'auto', split <> 'test', experiment, skip_stats.arm, split, mode, seed
