"""The sft stage: supervised fine-tuning on thoughts and skips."""
