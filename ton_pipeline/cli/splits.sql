SELECT experiment, split, count(*) AS examples, count(DISTINCT image_hash) AS images
FROM examples GROUP BY ALL ORDER BY ALL
