# Real pictures of tables, where some questions are look-ups and some need arithmetic. It expects TabMWP in data/tabmwp.
model: HuggingFaceTB/SmolVLM-256M-Instruct
image: {max_pixels: 262144}  # 512 px

dataset:
  source: tabmwp
  path: data/tabmwp
  # It trains on the published validation problems, and their worked solutions are the thoughts.
  use: {train: validation, test: test}
  fractions: {validation: 0.12}
  limit: {train: 640}

corpus:
  dropout: 0.5
sft: {steps: 100, batch_size: 8, learning_rate: 0.001}
grpo:
  steps: 8
  prompts_per_step: 4
  prompts_per_pass: 2
  learning_rate: 0.00003
  beta: 0
  max_tokens: 320
evaluate: {max_tokens: 320, checkpoints: [grpo], splits: [test], batch_size: 64, timed: 0}

arms:
  routed:
    grpo: {token_budget: 42}  # half of what the model writes on the training problems when it always thinks
    choice: {}
  always-think: {corpus: {dropout: 0}, evaluate: {modes: [auto]}}
  never-think: {corpus: {dropout: 1}, evaluate: {modes: [auto]}}
  base: {sft: null, grpo: null, evaluate: {checkpoints: [base], modes: [auto]}}
