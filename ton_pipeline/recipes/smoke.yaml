# Every stage on a real model, in a few minutes on a CPU. It checks an install, and learns nothing.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image: {max_pixels: 65536}
dataset:
  source: scenes
  scenes: 24
  fractions: {test: 0.2}
  limit: {train: 16, test: 4}
thoughts: {max_tokens: 48, attempts: 2}
corpus:
  dropout: 0.5
sft: {steps: 12, batch_size: 4, learning_rate: 0.002}
grpo:
  steps: 2
  prompts_per_step: 2
  generations: 4
  max_tokens: 48
  min_format_rate: 0
evaluate: {max_tokens: 48, timed: 1}
report: {baseline: false}
