SELECT "checkpoint", mode, avg(accuracy) AS accuracy, avg(skip_rate) AS skip_rate, avg(mean_tokens) AS mean_tokens,
    avg(format_rate) AS format_rate, avg(agreement) AS agreement, avg(stop_rate) AS stop_rate
FROM skip_stats WHERE experiment = $experiment AND arm = $arm AND split = $split
GROUP BY "checkpoint", mode
ORDER BY checkpoint_order("checkpoint"), list_position(['direct', 'think', 'skip', 'auto'], mode)
