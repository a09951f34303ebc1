# A small model learns to skip easy questions and think on hard ones, on a CPU.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image: {max_pixels: 65536}  # 256 px

# Drawn shapes. The hard questions bring a worked thought, and the model writes those of the easy ones.
dataset: {source: scenes, scenes: 300, limit: {train: 320, validation: 40}}
thoughts: {max_tokens: 48}

corpus:
  dropout: 0.5
sft: {steps: 70, batch_size: 8, learning_rate: 0.001}
grpo:
  steps: 36
  prompts_per_step: 4
  prompts_per_pass: 4
  learning_rate: 0.0001
  beta: 0
  max_tokens: 64
evaluate: {max_tokens: 64, timed: 6}

arms:
  # Not the paper's reward, which has no term for skipping: a thought must gain 10 points of accuracy to be worth it.
  routed: {grpo: {think_price: 0.1}}
