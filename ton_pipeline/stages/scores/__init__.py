"""The scores stage: the completions, scored."""
