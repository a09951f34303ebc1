"""The sft and grpo stages, over TRL's trainers."""
