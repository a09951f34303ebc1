# Which objective chooses best: easy and hard questions about drawn shapes, against fixed policies.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image: {max_pixels: 65536}
dataset:
  source: scenes
  scenes: 450
  fractions: {validation: 0.13, test: 0.37}
  limit: {validation: 100, test: 300}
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
evaluate: {max_tokens: 64, checkpoints: [grpo], timed: 0}
report: {baseline: always-think}

arms:
  routed: {seeds: [0, 1, 2], grpo: {think_price: 0.1}, choice: {}}
  always-think: {seeds: [0, 1, 2], corpus: {dropout: 0}, evaluate: {modes: [auto]}}
  never-think: {seeds: [0, 1, 2], corpus: {dropout: 1}, evaluate: {modes: [auto]}}
  ton: {}
  bonus: {grpo: {skip_bonus: 0.2}}
  adaptive: {corpus: {adaptive: true}}
