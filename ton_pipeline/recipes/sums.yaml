# One question on every image, so that only the image shows whether it is worth a thought.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image: {max_pixels: 65536}
dataset:
  source: scenes
  task: sums
  scenes: 680
  fractions: {validation: 0.24, test: 0.25}

corpus:
  dropout: 0.5
sft: {steps: 70, batch_size: 8, learning_rate: 0.001}
grpo: null
evaluate: {max_tokens: 72, checkpoints: [choice], timed: 0}

arms:
  routed: {choice: {}}
