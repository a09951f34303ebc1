# What `ton doctor` runs: every stage, as briefly as it can, on a random model that has a think block and learns nothing.
model: ./model
image: {max_pixels: 12544}
dataset:
  source: scenes
  task: sums
  scenes: 24
  fractions: {validation: 0.25, test: 0.25}
  limit: {train: 8, validation: 4, test: 4}
corpus: {adaptive: true, samples: 2}
sft: {steps: 2, batch_size: 4}
skip_sft: {steps: 2}
grpo: {steps: 2, prompts_per_step: 2, generations: 4, max_tokens: 32, min_format_rate: 0}
evaluate: {max_tokens: 32, checkpoints: [choice], timed: 1}
report: {baseline: false}
vllm: {gpu_memory: 0.3}  # GRPO's engine starts beside the one that the other stages share
choice: {}
arms:
  trained: {}
  untrained: {sft: null, grpo: null}
