# Just what the paper's Table 2 needs. Afterwards: ton sql "select * from paper_table2"
# Each part follows your experiment of that name, or else the recipe, and shares its stored work.
parts:
  clevr-3b:
    extends: paper-clevr
    arms: [vanilla-grpo, ton]
    dataset: {splits: null}
    evaluate: &table {checkpoints: [base, grpo], modes: [auto], direct: false}
  geoqa-3b:
    extends: paper-geoqa
    arms: [vanilla-grpo, ton]
    evaluate: *table
  geoqa-7b:
    extends: paper-geoqa
    model: Qwen/Qwen2.5-VL-7B-Instruct
    arms: [vanilla-grpo, ton]
    evaluate: *table
