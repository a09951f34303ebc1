# A small model learns to read a receipt's total where it is printed, and to work it out where it is not. On a CPU.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image: {max_pixels: 65536}  # 256 px

# Drawn receipts. Most bring a worked thought, and the model writes the others' by reverse thinking.
dataset:
  source: scenes
  task: receipts
  scenes: 820
  fractions: {validation: 0.14, test: 0.3}
  limit: {train: 440, validation: 96, test: 200}
thoughts: {max_tokens: 48}

corpus:
  dropout: 0.5
sft: {steps: 80, batch_size: 8, learning_rate: 0.001}
skip_sft: {steps: 56, learning_rate: 0.0007, beta: 1}  # reading a total is a new skill, which takes more than the default
grpo:
  steps: 4
  prompts_per_step: 4
  prompts_per_pass: 4
  learning_rate: 0.00003
  beta: 0
  max_tokens: 64
evaluate: {max_tokens: 64, checkpoints: [grpo], splits: [test], batch_size: 64, timed: 0}

# The planner adds the baseline `always-think`: the same model, trained on all its thoughts.
arms:
  routed:
    choice: {}  # think only as often as it takes to stay within a point of always thinking
