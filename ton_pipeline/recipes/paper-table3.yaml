# Just what the paper's Table 3 needs. Afterwards: ton sql "select * from paper_table3"
# Each part follows your experiment of that name, or else the recipe, and shares its stored work.
parts:
  3b:
    extends: paper-aitz
    arms:
      ton: {evaluate: {checkpoints: [base, grpo]}}
      all-thoughts: {corpus: {dropout: 0}, evaluate: {checkpoints: [sft, grpo]}}
      no-think: {corpus: {dropout: 1}, grpo: null, evaluate: {checkpoints: [sft]}}
    evaluate: {modes: [auto], direct: false}
  7b:
    extends: paper-aitz
    model: Qwen/Qwen2.5-VL-7B-Instruct
    arms: [ton, all-thoughts]
    evaluate: {checkpoints: [base, grpo], modes: [auto], direct: false}
