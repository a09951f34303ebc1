-- The baseline is an arm's last checkpoint, answering freely.
CREATE VIEW baseline_stats AS
SELECT experiment, s.arm, split, accuracy, mean_tokens
FROM arm_stats s JOIN experiments e USING (experiment) WHERE s.arm = e.baseline AND mode = 'auto';
