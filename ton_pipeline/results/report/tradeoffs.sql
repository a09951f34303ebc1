SELECT method, setting, estimated, accuracy, agreement, mean_tokens FROM tradeoffs
WHERE experiment = $experiment AND arm = $arm AND split = $split AND seed = $seed ORDER BY mean_tokens DESC, method
