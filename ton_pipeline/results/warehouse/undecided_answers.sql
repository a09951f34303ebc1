-- The pairs of answers that are spelled differently, and of which a gold does not say whether they mean the same.
SELECT DISTINCT predicted_answer, baseline_answer, question
FROM predictions JOIN baseline_predictions USING (experiment, seed, example_id)
JOIN (SELECT experiment, example_id, question FROM examples) USING (experiment, example_id)
WHERE predicted_answer <> baseline_answer AND (correct OR baseline_correct) IS NOT TRUE
