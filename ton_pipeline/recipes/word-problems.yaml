# A text-only model on short word problems, on a CPU. It expects SVAMP and MAWPS in data/svamp.
model: HuggingFaceTB/SmolLM2-135M-Instruct

# It trains on MAWPS, with the steps of each equation as the thought, and tests on SVAMP.
dataset:
  source: svamp
  path: data/svamp
  limit: {validation: 100}
thoughts: {max_tokens: 64}

corpus:
  dropout: 0.5
sft: {steps: 120, batch_size: 8, learning_rate: 0.001}
grpo:
  steps: 12
  prompts_per_step: 4
  prompts_per_pass: 4
  learning_rate: 0.00003
  beta: 0
  max_tokens: 72
evaluate: {max_tokens: 72, checkpoints: [grpo], batch_size: 64, timed: 0}

arms:
  routed: {grpo: {think_price: 0.05}, choice: {}}
  always-think: {corpus: {dropout: 0}, evaluate: {modes: [auto], direct: false}}
  never-think: {corpus: {dropout: 1}, evaluate: {modes: [auto], direct: false}}
