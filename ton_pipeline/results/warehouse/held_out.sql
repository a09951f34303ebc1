-- Every figure leaves out the examples that training also saw. A split that has no others keeps them, as `train` does,
-- and gets no verdict.
CREATE VIEW held_out_predictions AS
SELECT p.* FROM predictions p
LEFT JOIN (SELECT DISTINCT experiment, example_id, true AS seen FROM seen_in_training) USING (experiment, example_id)
QUALIFY seen IS NULL OR bool_and(seen IS NOT NULL) OVER (PARTITION BY experiment, split);
