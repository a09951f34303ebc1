SELECT experiment, arm, seed, split, "checkpoint", mode, n,
    printf('%.2f (%.2f-%.2f)', accuracy, accuracy_low, accuracy_high) AS "accuracy (95%)",
    if(golds < n, printf('%.2f', agreement), NULL) AS agreement,
    printf('%.2f', skip_rate) AS skips,
    if(stop_rate > 0, printf('%.2f', stop_rate), NULL) AS stops,
    printf('%.1f', mean_tokens) AS tokens
FROM skip_stats
