"""The corpus stage: thought dropout."""
