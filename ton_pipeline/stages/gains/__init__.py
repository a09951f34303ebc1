"""The gains stage: what a thought is worth on each example."""
