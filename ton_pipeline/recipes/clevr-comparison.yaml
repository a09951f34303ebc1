# The paper's comparison of arms, on clevr-cpu's data and settings. It shares that experiment's stored work.
parts:
  cpu:
    extends: clevr-cpu
    evaluate: {checkpoints: [base, grpo], modes: [auto]}
    arms:
      ton: {}
      ton-20: {corpus: {dropout: 0.2}}
      ton-80: {corpus: {dropout: 0.8}}
      all-thoughts: {corpus: {dropout: 0}}
      vanilla-grpo: {sft: null}
      hybrid-prompt: {sft: null, prompt: {template: hybrid}}
