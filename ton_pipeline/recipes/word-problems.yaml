# A text-only model on short word problems, on a CPU. It expects SVAMP and MAWPS in data/svamp.
model: HuggingFaceTB/SmolLM2-135M-Instruct

# It trains on MAWPS, with the steps of each equation as the thought, and tests on SVAMP.
dataset:
  source: svamp
  path: data/svamp
  limit: {validation: 256}  # the choice is fitted on these
thoughts: {max_tokens: 64}

corpus:
  dropout: 0.5
sft: {steps: 132, batch_size: 8, learning_rate: 0.001}
grpo: null
evaluate: {max_tokens: 72, checkpoints: [choice], splits: [test], batch_size: 64, timed: 0}

arms:
  routed: {choice: {}}
  always-think: {corpus: {dropout: 0}, evaluate: {modes: [auto]}}
  never-think: {corpus: {dropout: 1}, evaluate: {modes: [auto]}}
