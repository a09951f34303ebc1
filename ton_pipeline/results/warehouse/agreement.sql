-- It stays NULL where the baseline gave no short answer. `same_answers` has the undecided pairs that mean the same.
UPDATE predictions SET agrees = CASE
    WHEN predicted_answer IS NULL THEN false
    WHEN predicted_answer = b.baseline_answer THEN true
    WHEN correct OR b.baseline_correct THEN correct AND b.baseline_correct
    ELSE EXISTS (
        FROM same_answers s WHERE s.predicted_answer = predictions.predicted_answer
            AND s.baseline_answer = b.baseline_answer AND s.question = b.question
    ) END
FROM (
    FROM baseline_predictions JOIN (SELECT experiment, example_id, question FROM examples) USING (experiment, example_id)
) b
WHERE b.experiment = predictions.experiment AND b.seed = predictions.seed AND b.example_id = predictions.example_id
    AND b.baseline_answer IS NOT NULL;
