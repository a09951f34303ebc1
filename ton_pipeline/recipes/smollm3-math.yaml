# SmolLM3-3B learns to stop on word problems without their golds. It resumes.
# On a CPU it takes many hours, and 24 GB are enough only in bfloat16.
# `python -m ton_pipeline.bench.math_prompts FOLDER` writes the table, from gsm8k/, svamp/ and bbh/ in that folder.
model: HuggingFaceTB/SmolLM3-3B

# train: GSM8K's training split and MAWPS. test: GSM8K's test split and SVAMP.
# The splits `bbh` and `writing` show what the stop does on other prompts.
dataset: {path: data/math_prompts.jsonl, golds: optional}
prompt: {template: verbatim}

sft: null
grpo: null
evaluate: {max_tokens: 1536, checkpoints: [choice], modes: [auto], timed: 0, batch_size: 16}
report: {margin: 0.05}

arms:
  stopping:
    choice: {max_loss: 0.03}  # answers that change, of which some were wrong anyway
