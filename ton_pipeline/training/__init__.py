"""The losses, the SFT and GRPO trainers, resuming and validation."""
