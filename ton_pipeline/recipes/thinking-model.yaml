# A model that already thinks, and a file of prompts. It learns to end each thought once its answer has settled.
model: HuggingFaceTB/SmolLM3-3B  # the one that you serve

dataset:
  path: data/prompts.jsonl  # a table, chat messages or a log of OpenAI requests. Several hundred rows are enough.
  golds: optional           # a row with no gold is judged by the model's own answer after its whole thought
prompt: {template: verbatim}  # the model sees just your messages

sft: null
grpo: null
evaluate:
  max_tokens: 2048  # room for a whole thought and its reply
  checkpoints: [choice]
  modes: [auto]
  splits: [test]
  timed: 0
report: {margin: 0.05}  # the loss that the verdict must rule out

# The planner adds the baseline `original`: the same model, untouched.
arms:
  stopping:
    choice: {max_loss: 0.02}  # with no golds, the share of the answers that may change
