# The paper's navigation experiment: AITZ, trained on General and tested on four domains. It fits 8 GPUs of 80 GB.
model: Qwen/Qwen2.5-VL-3B-Instruct  # or Qwen/Qwen2.5-VL-7B-Instruct
image: {min_pixels: 3136, max_pixels: 501760}
tuning: {method: full, vision: true}
seeds: [0]
execution: {devices: 8, strategy: fsdp}
prompt: {coordinates: unit}

# AITZ brings its own thoughts, so there is no reverse thinking.
dataset:
  source: aitz
  path: data/android_in_the_zoo
  domains: [general]
  history: 4
  limit: {train: 1000}

corpus: {dropout: 0.5}
sft: {epochs: 2, batch_size: 64, learning_rate: 0.00001, max_tokens: 2048}
grpo: {steps: 100, prompts_per_step: 16, generations: 8, learning_rate: 0.000001, beta: 0.04, max_tokens: 2048}
scoring: {tolerance: 0.14}
evaluate: {max_tokens: 512}

arms:
  ton: {}
  ton-20: {corpus: {dropout: 0.2}}
  ton-80: {corpus: {dropout: 0.8}}
  vanilla-grpo: {sft: null}
  all-thoughts: {corpus: {dropout: 0}}  # what the paper calls GRPO on this task
  no-think: {corpus: {dropout: 1}}
  hybrid-prompt: {sft: null, prompt: {template: hybrid}}
  skip-reward: {sft: null, grpo: {skip_reward: 1}}
  # To evaluate a checkpoint that exists, with no training:
  # theirs: {model: NAME_OR_FOLDER, sft: null, grpo: null}
