# One question on every image, so that only the image shows whether it is worth a thought.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image: {max_pixels: 65536}
dataset:
  source: scenes
  task: sums
  scenes: 560
  fractions: {validation: 0.08, test: 0.3}

corpus:
  dropout: 0.5
sft: {steps: 70, batch_size: 8, learning_rate: 0.001}
grpo:
  steps: 12
  prompts_per_step: 4
  prompts_per_pass: 4
  learning_rate: 0.00003
  beta: 0
  max_tokens: 72
evaluate: {max_tokens: 72, checkpoints: [grpo], timed: 0}

arms:
  routed: {grpo: {think_price: 0.25}, choice: {examples: 256}}
