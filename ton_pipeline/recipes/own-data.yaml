# Your own table of images on one GPU of 24 GB, with always-think and never-think arms to compare against.

# Apache-2.0, and the largest Qwen3-VL that trains beside vLLM in 24 GB. It does not think yet, so its replies are short.
# If you serve a model that does, such as Qwen/Qwen3-VL-4B-Thinking or Qwen/Qwen3.5-4B, name that, and raise `max_tokens`
# to 1536 under `thoughts` and `evaluate`. On a CPU, try HuggingFaceTB/SmolVLM-256M-Instruct.
model: Qwen/Qwen3-VL-4B-Instruct
image: {max_pixels: 401408}  # about 400 image tokens. Lower it for speed, raise it for fine detail.
tuning: {method: lora, rank: 16}  # add `bits: 4` for a card of 16 GB

dataset:
  source: table
  path: data/table.csv  # or .tsv, .json, .jsonl, .parquet, .xlsx
  # Each row's kind of answer is inferred from its gold. To name one for all rows:
  # kind: text  # or number, choice, point, action
  # The columns image, question and answer (or label) are found by name. Map others:
  # columns: {image: Photo, answer: Defect, thought: Rationale}
  # For a file with only images and labels:
  # question: Which defect does this part have?
  # offer_labels: true
  # Rows are split 70/10/20 by image. To keep all of one customer or batch in one split:
  # group_by: batch

corpus:
  dropout: 0.5
sft: {epochs: 2, batch_size: 16}
# GRPO has raised no accuracy in this project's runs so far. To try it on your task, which fits the same GPU:
# grpo: {steps: 100, prompts_per_step: 8, generations: 8, max_tokens: 384}
grpo: null
validation: {every: 50, keep: best}  # each stage keeps the weights that do best on the validation split
evaluate: {max_tokens: 384}
report: {margin: 0.05}  # the loss of accuracy that you accept

arms:
  routed:
    choice: {max_loss: 0.01}  # it thinks as little as it can within this loss, judged on the validation split
  always-think: {corpus: {dropout: 0}}
  never-think: {corpus: {dropout: 1}}
