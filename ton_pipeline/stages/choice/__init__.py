"""The choice stage: when to think."""
