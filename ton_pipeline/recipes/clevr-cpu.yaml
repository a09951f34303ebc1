# The paper's method on real CLEVR images, scaled to a CPU. It expects CLEVR v1.0 in data/CLEVR_v1.0.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image: {max_pixels: 262144}  # 512 px

dataset:
  source: clevr
  path: data/CLEVR_v1.0
  questions: [items, color, shape, size, material]
  per_attribute: 1
  # The rows are split by image, so the training images are all that is needed.
  use: {train: train}
  limit: {train: 480, validation: 60, test: 260}
thoughts: {max_tokens: 48}

corpus:
  dropout: 0.5
sft: {steps: 80, batch_size: 8, learning_rate: 0.0005}
grpo:
  steps: 20
  prompts_per_step: 4
  prompts_per_pass: 4
  learning_rate: 0.00005
  max_tokens: 64
evaluate: {max_tokens: 64}
