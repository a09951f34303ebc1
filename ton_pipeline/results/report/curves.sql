SELECT arm, step, avg(reward) AS reward, avg(skip_rate) AS skip_rate, avg(mean_tokens) AS mean_tokens
FROM training_steps WHERE experiment = $experiment AND stage = 'grpo' GROUP BY ALL ORDER BY arm, step
