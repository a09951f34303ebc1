-- The order in which checkpoints are made.
CREATE MACRO checkpoint_order(name) AS list_position(['base', 'sft', 'grpo', 'choice'], name);

ALTER TABLE predictions ADD agrees BOOLEAN;

-- The tables that no stage writes.
CREATE TABLE experiments (experiment TEXT, margin DOUBLE, token_budget DOUBLE, arm TEXT, baseline TEXT);
CREATE TABLE arms (experiment TEXT, arm TEXT, max_loss DOUBLE);
CREATE TABLE out_of_date (experiment TEXT, stale_reason TEXT);
CREATE TABLE verdicts (
    experiment TEXT, split TEXT, arm TEXT, mode TEXT, baseline_arm TEXT, baseline_mode TEXT, n INTEGER,
    accuracy DOUBLE, baseline_accuracy DOUBLE, difference DOUBLE, difference_low DOUBLE, difference_high DOUBLE,
    margin DOUBLE, verdict TEXT, n_needed BIGINT, is_headline BOOLEAN, measure TEXT, agreement DOUBLE, left_out INTEGER
);
CREATE TABLE artifacts (
    experiment TEXT, arm TEXT, seed INTEGER, stage TEXT, asset TEXT, key TEXT, folder TEXT, parameters JSON,
    parents JSON, engine TEXT, libraries JSON, seconds DOUBLE, created TEXT
);
