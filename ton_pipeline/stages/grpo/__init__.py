"""The grpo stage: reinforcement learning from rewards."""
