from ton_pipeline.training.grpo.groups import RolloutLog

OTHER_COLUMNS = dict.fromkeys(("skipped", "correct", "format_ok", "truncated", "completion_tokens"), 0)


def test_a_group_is_flat_where_the_rewards_are_equal_within_each_mode():
    log, modes = RolloutLog([]), ("think", "think", "skip", "skip")
    for rewards in ([2, 2, 1, 1], [1, 1, 1, 1], [2, 2, 1, 2], [2, 1, 2, 1]):
        log.groups.append([{"mode": m, "reward": r, **OTHER_COLUMNS} for m, r in zip(modes, rewards, strict=True)])
    assert log.end_step(1)["flat_group_rate"] == 0.5
