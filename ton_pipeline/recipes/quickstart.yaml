# A small model learns to skip easy questions and think on hard ones, on a CPU.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image: {max_pixels: 65536}  # 256 px

# Drawn shapes. The hard questions bring a worked thought, and the model writes those of the easy ones.
dataset: {source: scenes, scenes: 300}
thoughts: {max_tokens: 48}

corpus:
  dropout: 0.5
sft: {steps: 90, batch_size: 8, learning_rate: 0.001}
grpo:
  steps: 40
  prompts_per_step: 4
  prompts_per_pass: 4
  learning_rate: 0.0001
  beta: 0
  max_tokens: 64
evaluate: {max_tokens: 64}

arms:
  # The paper's reward has no term for skipping, and on mixed work it drifts to always thinking.
  routed: {grpo: {skip_bonus: 0.2}}
