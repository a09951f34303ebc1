# Real pictures of tables, where some questions are look-ups and some need arithmetic. It expects TabMWP in data/tabmwp.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image: {max_pixels: 262144}  # 512 px

dataset:
  source: tabmwp
  path: data/tabmwp
  # It trains on the published validation problems, and their worked solutions are the thoughts.
  use: {train: validation, test: test}
  fractions: {validation: 0.33}  # the choice is fitted on these
  limit: {train: 640}

corpus:
  dropout: 0.5
sft: {steps: 108, batch_size: 8, learning_rate: 0.001}
grpo: null  # it changed no accuracy here
evaluate: {max_tokens: 320, checkpoints: [choice], splits: [test], batch_size: 64, timed: 0}

arms:
  routed: {seeds: [0, 1], choice: {}}
  always-think: {seeds: [0, 1], corpus: {dropout: 0}, evaluate: {modes: [auto]}}
  never-think: {corpus: {dropout: 1}, evaluate: {modes: [auto]}}
  base: {sft: null, evaluate: {modes: [auto]}}
