"""The predictions stage: completions on the held-out splits."""
