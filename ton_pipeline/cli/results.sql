SELECT experiment, arm, seed, split, "checkpoint", mode, n,
    printf('%.2f (%.2f-%.2f)', accuracy, accuracy_low, accuracy_high) AS "accuracy (95%)",
    printf('%.2f', skip_rate) AS skips,
    printf('%.1f', mean_tokens) AS tokens
FROM skip_stats
