# The paper's text-only experiment: GSM8K, with a model that already thinks. It fits 8 GPUs of 80 GB.
# The paper gives no settings for it, so these follow its geometry experiment.
model: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
tuning: {method: full}
seeds: [0]
execution: {devices: 8}

dataset:
  source: gsm8k
  path: data/gsm8k
  limit: {train: 1000}

# The thoughts are the model's own right samples, which are far longer than GSM8K's worked solutions.
thoughts: {supplied: false, max_tokens: 2048}
corpus: {dropout: 0.5}
sft: {epochs: 2, batch_size: 64, learning_rate: 0.00001}
grpo: {steps: 300, prompts_per_step: 16, generations: 4, learning_rate: 0.000001, beta: 0.04, max_tokens: 2048}
evaluate: {max_tokens: 2048}
report: {baseline: base}

arms:
  ton: {}
  vanilla-grpo: {sft: null}
  base: {sft: null, grpo: null}
