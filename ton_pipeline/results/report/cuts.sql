-- Stopped thoughts beside the whole ones: up to four that kept the baseline's answer, and up to two that did not.
SELECT question, completion, whole_completion, predicted_answer, whole_answer, completion_tokens, whole_tokens,
    count(*) OVER () AS total
FROM held_out_predictions
JOIN (
    SELECT experiment, arm, seed, example_id,
        completion AS whole_completion, answer AS whole_answer, completion_tokens AS whole_tokens
    FROM whole_thoughts
) USING (experiment, arm, seed, example_id)
JOIN (SELECT experiment, example_id, question FROM examples) USING (experiment, example_id)
WHERE experiment = $experiment AND arm = $arm AND seed = $seed AND split = $split AND "checkpoint" = $checkpoint
    AND mode = 'auto' AND stopped
QUALIFY row_number() OVER (PARTITION BY agrees IS FALSE ORDER BY example_id) <= if(agrees IS FALSE, 2, 4)
ORDER BY agrees IS FALSE, example_id
