# The paper's geometry experiment: GeoQA without its choices. It fits 8 GPUs of 80 GB.
model: Qwen/Qwen2.5-VL-3B-Instruct  # or Qwen/Qwen2.5-VL-7B-Instruct
image: {min_pixels: 3136, max_pixels: 501760}
tuning: {method: full, vision: true}
seeds: [0]
execution: {devices: 8, strategy: fsdp}

dataset:
  source: hub
  name: leonardPKU/GEOQA_R1V_Train_8K
  kind: number
  limit: {train: 1000}
  splits:
    test: {source: geoqa, path: data/geoqa}

thoughts: {max_tokens: 1024}
corpus: {dropout: 0.5}
sft: {epochs: 2, batch_size: 64, learning_rate: 0.00001, max_tokens: 2048}
grpo: {steps: 300, prompts_per_step: 16, generations: 4, learning_rate: 0.000001, beta: 0.04, max_tokens: 2048}
# The paper's table says that it tests on the test set, and its appendix on the training subset.
evaluate: {splits: [test, train], max_tokens: 1024}

arms:
  ton: {}
  ton-20: {corpus: {dropout: 0.2}}
  ton-80: {corpus: {dropout: 0.8}}
  vanilla-grpo: {sft: null}
  all-thoughts: {corpus: {dropout: 0}}  # the control that tells SFT's effect from dropout's
  no-think: {corpus: {dropout: 1}}
  hybrid-prompt: {sft: null, prompt: {template: hybrid}}
  skip-reward: {sft: null, grpo: {skip_reward: 1}}
  # To evaluate a checkpoint that exists, with no training:
  # theirs: {model: NAME_OR_FOLDER, sft: null, grpo: null}
