# What the warehouse's columns mean, and the tables that no stage declares. `table.column` overrides a column's general meaning.
tables:
  artifacts: The lineage of every output that the other tables were built from.
  skip_stats: Accuracy, skip rate and tokens of each checkpoint, split and mode.
  experiments: Each experiment's report settings.
  out_of_date: Experiments with results that are no longer current. The schema history has those results.
  verdicts: Whether an arm and mode is as accurate as another within the margin, at their last checkpoints.
  arms: Each scored arm's largest loss, which its default threshold is held to.
  held_out_predictions: The predictions that the figures count, which are those on examples that training did not see.
  baseline_predictions: The baseline's reply to each example, for each seed of the experiment.
  final_predictions: The predictions of each arm's last checkpoint.
  arm_stats: Accuracy and cost of each arm's last checkpoint, averaged over seeds.
  baseline_stats: Accuracy and tokens of each experiment's baseline, averaged over seeds.
  mode_outcomes: Each example's own choice beside its forced thought and its forced skip.
  routing_stats: Whether a checkpoint skips the right examples, and where its saving comes from, averaged over seeds.
  leaks: Completions that reason after a blank think block.
  slice_stats: Skip rate and accuracy by each of the source's own columns, averaged over seeds.
  dial: Accuracy against tokens, for every threshold on p_skip.
  thresholds: The export's default threshold, if one qualifies, and what it gives on each split.
  split_overlap: Images of a held-out split that are also in train, as they are or as copies.
  navigation_steps: The predictions on AITZ, with each step's place in its episode.
  navigation_stats: The AITZ metrics of each checkpoint, split, mode and domain.
  paper_table2: The paper's Table 2 beside the results of the recipe paper-table2, averaged over seeds.
  paper_table3: The paper's Table 3 beside the results of the recipe paper-table3, averaged over seeds.
columns:
  experiment: The experiment's name.
  arm: The arm. NULL for a stage that all arms share.
  seed: The training seed. NULL for a stage that all seeds share.
  stage: The stage's name.
  example_id: A hash of the example's pixels and question.
  split: train, validation, test, or the name of an out-of-domain split.
  question: The question, without image markers.
  answer: The gold answer, as typed. Several accepted answers are a JSON list, and an option is its letter. Empty where there is none.
  predicted_answer: The final answer that was read from the completion. NULL if it has none or was cut off, and for a row with no gold if it has no short one.
  stopped: The thought was ended early.
  stops.answer: The model's short answer, if its thought is ended here. NULL where it gives none.
  paragraph: How many paragraphs of the thought come before the point. A stop at 0 is a skip.
  stops.tokens: The output tokens before the point.
  characters: The characters of whole_thoughts.completion before the point.
  stops.agrees: The answer equals that after the whole thought, or for one that was cut off, that at its last point.
  stops.correct: The answer matches the gold. NULL for a row with no gold.
  settled: This point and all later ones agree.
  stops.loss: The accuracy that a stop here loses. With no gold, 1 where it does not agree.
  fitted: The stop was fitted on this thought. The others are those of the evaluated splits.
  reply_tokens: The output tokens from the closing tag on.
  whole_thoughts.answer: The answer after the whole thought. NULL where it has no short one, or was cut off.
  p_stop: How sure the probe is that the answer has settled. The thought ends at the first point above the threshold.
  tradeoffs.method: original, stop, cap, no-think, brief, or best for a stop just where each answer settles.
  setting: The threshold of stop, the thought tokens of cap, or the share of the prompts of no-think.
  estimated: It takes the short answer at each stop, and a reply as long as the original's. Other rows were generated.
  tradeoffs.agreement: The share of the original's short answers that stay the same.
  elicited: No rule found an answer in the reply, so `predicted_answer` is what the model said when it was asked for it.
  source_image: The path of the example's first image file, from the project's folder. NULL where it had no file.
  train_image_hash: The training image of which it is a copy.
  kind: How the answer is matched.
  thought: The text of the think block.
  position: The turn's place in its conversation, from 0.
  role: system, user or assistant.
  turns.text: The message, as it was logged.
  turns.images: How many of the example's images the turn shows. The turns take them in order.
  matched_by: image, copy for a resized or compressed one, or text for a question that has no image.
  examples.thought: The thought that the source brought, if any.
  group_id: The value of dataset.group_by, or the group that the source gave, such as an episode, or else the image.
  stale_reason: Why the results are not current.
  image_hash: The image's pixel hash, and its name under .ton/store/images. Of several images, the first.
  images: The hashes of all the example's images.
  source_row: Where the row is in its source.
  rejects.source_row: Where the row is in its source. After the dataset stage, its example_id.
  reason: Why it was set aside.
  origin: source, reverse for one that the base model wrote from the answer, or own for a thinking model's sample.
  step: The optimizer step, from 1.
  validation_steps.step: The optimizer steps before the evaluation. 0 is the model that GRPO starts from.
  utility: The mean reward under the stage's objective, less the price of a thought.
  kept: These weights are the stage's output. NULL until the stage ends.
  loss: The training loss.
  reward: Format plus outcome, plus any bonus, less the price of a thought.
  kl: The KL estimate against the model that GRPO started from. NULL where beta is 0.
  skip_rate: The share of skips, from 0 to 1.
  mean_tokens: The mean of completion tokens, the end token included.
  accuracy: The share of strictly correct answers, among the examples with a gold.
  accuracy_low: The lower end of the accuracy's 95% interval, allowing for questions that share a group.
  accuracy_high: The upper end of that interval.
  accuracy_paper: The share of answers that the paper's scorer accepts.
  format_rate: The share of well-formed completions.
  truncated_rate: The share of completions that hit the token limit.
  flat_group_rate: The share of groups with no reward spread.
  seconds: Wall time.
  completion: The model's text, without the end token.
  skipped: Well-formed, with a blank think block.
  correct: The predicted answer matches the gold answer.
  correct_paper: The paper's scorer accepts it.
  correct_type: For an action, its type is right. Otherwise NULL.
  format_ok: One think block, then one answer block or a thinking model's reply, and nothing else.
  truncated: It hit the token limit.
  prompt_tokens: Prompt tokens, the image's included.
  completion_tokens: Completion tokens, forced ones and the end token included.
  checkpoint: base, sft, grpo or choice. sft includes the stage skip_sft. The model after the stage choice is grpo in an arm with GRPO, and otherwise choice.
  think_completion: The completion when forced to think.
  skip_completion: The completion when forced to skip.
  think_reward: The reward of the forced thought, before any price.
  skip_reward: The reward of the forced skip.
  mode: auto (the model chooses), think or skip (forced), or direct (the base model asked for the answer alone).
  p_skip: The probability of the empty think block, given the opening tag.
  mean_p_skip: The skip rate that sampling would give. skip_rate is greedy decoding's.
  n: The number of examples.
  asset: The Dagster asset.
  key: The hash of the stage, its parameters and its parents' content.
  folder: Where the output is, from the project's root.
  parameters: Every setting that the output depends on.
  parents: The key and content hash of each input.
  engine: What generated the text, if the stage generates any.
  libraries: The versions that made it.
  created: When it was made, in UTC.
  domain: The AITZ domain.
  episode: The AITZ episode.
  episode_step: The step's number in its episode, from 0.
  episode_length: The steps in the episode.
  type_accuracy: The share of actions of the right type. Each direction of scrolling is a type.
  episodes: The number of episodes that have all their steps. The next three columns are over these.
  episode_success: The share of episodes with every step exact.
  goal_progress: The mean share of an episode that comes before its first wrong step.
  tokens_per_task: The mean of an episode's completion tokens.
  task: The task and the model's size.
  model: The model's size.
  method: The paper's name for the row.
  published_accuracy: The paper's accuracy, from 0 to 1.
  published_type_accuracy: The paper's type accuracy.
  accuracy_paper_train: Paper-style accuracy on the training subset, which the paper's appendix says it tests GeoQA on.
  published_minutes: The paper's GRPO time, on 8 H20 GPUs.
  grpo_minutes: Our GRPO time, on whatever ran it.
  published_length: The paper's length. Its unit is not stated, and some values are probably characters.
  final_tokens: Mean completion tokens over the last tenth of GRPO. For the baseline, on the test split.
  rollouts.mode: auto, or under the routed objective think or skip (forced).
  training_steps.skip_rate: The share of skips. Under the routed objective, the mean p_skip.
  pass_rate: The share of sampled direct answers that are correct.
  thought_tokens: The tokens of the thought's text, without its tags.
  mean_thought_tokens: The mean of thought tokens.
  mean_total_tokens: The mean of prompt and completion tokens together.
  latency_p50: The median seconds of a request made alone.
  latency_p95: Their 95th percentile. NULL for fewer than 20 requests.
  latency_mean: Their mean.
  timed: The number of requests that were timed.
  seeds: The number of training seeds that the row averages.
  margin: The loss of accuracy that the experiment accepts.
  token_budget: The mean completion tokens that the threshold may spend. NULL where it follows max_loss.
  experiments.arm: The arm that the report judges.
  baseline: The arm that it is judged against. NULL where there is no baseline.
  baseline_arm: The arm compared with.
  baseline_mode: Its mode.
  baseline_accuracy: Its accuracy.
  difference: The measure less the baseline's.
  measure: What the verdict stands on. It is accuracy, or agreement where the golds are too few.
  left_out: The split's examples that training also saw, and that the verdict does not count.
  difference_low: The lower end of the difference's 95% interval, resampled by group. It does not cover other seeds.
  difference_high: The upper end of that interval.
  verdict: pass where the whole interval is within the margin or better, fail where it is all beyond, else inconclusive.
  n_needed: Examples that would settle an inconclusive verdict four times in five, if the difference holds.
  is_headline: The judged arm against its baseline. It is true on one row of each split, and on none without a baseline.
  choices.p_skip: The probability of a skip under a choice that was fitted without this example.
  held_out_p_skip: What the dial goes by. It is choices.p_skip where the checkpoint's choice was fitted on the example, and otherwise p_skip.
  think_correct: Correct when forced to think.
  skip_correct: Correct when forced to skip.
  think_tokens: Completion tokens when forced to think.
  skip_tokens: Completion tokens when forced to skip.
  both_right: The share that is right in both forced modes.
  only_think: The share that is right only with a thought.
  only_skip: The share that is right only without one.
  neither: The share that is wrong in both.
  think_accuracy: Accuracy when forced to think.
  skip_accuracy: Accuracy when forced to skip.
  random_accuracy: The expected accuracy of skipping at random, at the same rate.
  lift: Accuracy less random_accuracy.
  lift_low: The lower end of the lift's 95% interval, allowing for questions that share a group.
  lift_high: The upper end of that interval.
  oracle_gap: What choosing the better mode for each example, with hindsight, would add to accuracy.
  leak_rate: The share of blank think blocks that are followed by reasoning.
  skipped_right: The share of examples that it skipped and got right.
  skipped_wrong_anyway: The share that it skipped and got wrong, and also gets wrong when forced to think.
  skipped_lost: The share that it skipped and got wrong, and gets right when forced to think.
  saved_right: The tokens that the skips of skipped_right save against forced thoughts, as a mean over all examples.
  saved_wrong_anyway: The same for skipped_wrong_anyway.
  saved_lost: The same for skipped_lost.
  saved_by_length: The rest of the saving against the baseline, from shorter thoughts. Negative for longer ones, and NULL without a baseline.
  column_name: One of the source's own columns, or kind.
  value: Its value, as text.
  threshold: Skip where p_skip is above this. 0 always skips, and 1 always thinks.
  met: False where no threshold was within the token budget on validation. The export then has no default.
  max_loss: The arm's choice.max_loss, or that key's default.
  golds: The number of examples that have a gold.
  predictions.agrees: The answer equals the baseline's. NULL where the baseline gave no short answer.
  final_predictions.agrees: As in predictions.
  held_out_predictions.agrees: As in predictions.
  agreement: The share of the baseline's short answers that the model also gives.
  stop_rate: The share of thoughts that were ended early. A skip is not one.
  baseline_completion: The baseline's text.
  baseline_answer: Its answer. NULL where it has no short one, or was cut off.
  baseline_correct: That answer matches the gold.
  baseline_tokens: Its completion tokens.
  baseline_skipped: It skipped its thought.
  baseline_truncated: It hit the token limit.
  baseline_elicited: Its answer was read by asking the model.
