CREATE TABLE examples (
    experiment TEXT, example_id TEXT, split TEXT, question TEXT, answer TEXT, kind TEXT, thought TEXT,
    image_hash TEXT, images TEXT[], source_row TEXT, source_image TEXT
);
CREATE TABLE image_copies (experiment TEXT, image_hash TEXT, train_image_hash TEXT);
CREATE TABLE rejects (experiment TEXT, arm TEXT, seed INTEGER, stage TEXT, source_row TEXT, reason TEXT);
CREATE TABLE thoughts (experiment TEXT, arm TEXT, example_id TEXT, thought TEXT, origin TEXT);
CREATE TABLE training_steps (
    experiment TEXT, arm TEXT, seed INTEGER, stage TEXT, step INTEGER, loss DOUBLE, reward DOUBLE, kl DOUBLE,
    skip_rate DOUBLE, mean_tokens DOUBLE, accuracy DOUBLE, format_rate DOUBLE, truncated_rate DOUBLE,
    flat_group_rate DOUBLE, seconds DOUBLE
);
CREATE TABLE rollouts (
    experiment TEXT, arm TEXT, seed INTEGER, step INTEGER, example_id TEXT, mode TEXT, completion TEXT,
    reward DOUBLE, skipped BOOLEAN, correct BOOLEAN, format_ok BOOLEAN, truncated BOOLEAN, completion_tokens INTEGER
);
CREATE TABLE predictions (
    experiment TEXT, arm TEXT, seed INTEGER, "checkpoint" TEXT, split TEXT, mode TEXT, example_id TEXT,
    completion TEXT, format_ok BOOLEAN, correct BOOLEAN, correct_paper BOOLEAN, correct_type BOOLEAN,
    skipped BOOLEAN, truncated BOOLEAN, prompt_tokens INTEGER, completion_tokens INTEGER, thought_tokens INTEGER,
    p_skip DOUBLE, predicted_answer TEXT
);
CREATE TABLE latencies (
    experiment TEXT, arm TEXT, seed INTEGER, "checkpoint" TEXT, split TEXT, mode TEXT, example_id TEXT, seconds DOUBLE
);
CREATE TABLE pass_rates (experiment TEXT, arm TEXT, example_id TEXT, pass_rate DOUBLE);
CREATE TABLE gains (
    experiment TEXT, arm TEXT, seed INTEGER, example_id TEXT,
    think_completion TEXT, think_reward DOUBLE, think_correct BOOLEAN, think_tokens INTEGER,
    skip_completion TEXT, skip_reward DOUBLE, skip_correct BOOLEAN, skip_tokens INTEGER
);
CREATE TABLE experiments (experiment TEXT, margin DOUBLE, token_budget DOUBLE, arm TEXT, baseline TEXT);
CREATE TABLE verdicts (
    experiment TEXT, split TEXT, arm TEXT, mode TEXT, baseline_arm TEXT, baseline_mode TEXT, n INTEGER,
    accuracy DOUBLE, baseline_accuracy DOUBLE, difference DOUBLE, difference_low DOUBLE, difference_high DOUBLE,
    margin DOUBLE, verdict TEXT, n_needed BIGINT
);
CREATE TABLE artifacts (
    experiment TEXT, arm TEXT, seed INTEGER, stage TEXT, asset TEXT, key TEXT, folder TEXT, parameters JSON,
    parents JSON, engine TEXT, libraries JSON, seconds DOUBLE, created TEXT
);
