commands:
  init: recipe --project
  run: experiment --until --arm --trial --project --set
  probe: experiment --examples --arm --project
  estimate: experiment --gpu-memory --gpus --json --project
  status: experiment --json --project
  ui: --port --project
  sql: query --format|table|csv|json --project
  score: file --kind --paper --project
  report: experiment --project
  export: experiment folder --arm --seed --project --adapter
  ask: folder images question --mode|auto|think|skip|dial --threshold --trust-remote-code --json --kind
    --temperature --seed --base
  predict: folder table --out --question --mode|auto|think|skip|dial --threshold --kind --batch-size --image-column
    --question-column --image-root --sheet --encoding --trust-remote-code --temperature --seed --base
  serve: folder flags --port --engine|auto|vllm|transformers --vllm-python --trust-remote-code --base --allow-image-host
  gc: --yes --project --forget
  bench: workloads --rounds --json
  doctor: --vllm-python
python:
  Completion: text thought answer bare
  Example: example_id split images question answer kind thought? columns? history?
  Model: folder trust_remote_code? base?
  Reply: answer thought skipped p_skip completion tokens frame kind? content? truncated?
  Row: images question answer thought? split? columns? kind? group? where? problem? options? history?
  open_project: folder?
  OpenProject.run: self experiment until? arms? set?
  OpenProject.status: self experiment?
  OpenProject.sql: self query parameters?
  Model.ask: self image question mode? threshold? kind? history? temperature? seed?
  Model.predict: self frame mode? threshold? kind? question? image_root? batch_size? temperature? seed?
keys:
  choice: max_loss examples stop alternatives
  corpus: dropout adaptive samples
  evaluate: engine|auto|vllm|server|transformers checkpoints|base|sft|grpo|choice modes|auto|think|skip direct splits
    max_tokens batch_size timed
  execution: backend|local|ray address devices strategy|ddp|fsdp checkpoint_seconds
  grpo: engine|auto|vllm|server|transformers steps prompts_per_step prompts_per_pass generations learning_rate beta
    temperature max_tokens scale_rewards think_price token_price token_budget skip_bonus skip_reward rewards
    min_format_rate trl
  grpotrl: activation_checkpointing adam_beta1 adam_beta2 adam_epsilon lr_scheduler_type max_grad_norm warmup_steps
    weight_decay loss_type use_bias_correction_kl vllm_importance_sampling_clip_max num_iterations epsilon
    epsilon_high
  image: min_pixels max_pixels enforced
  prompt: template coordinates|auto|unit|pixels|thousandths system thinks date
  report: margin token_budget arm baseline
  scoring: tolerance
  server: url api_key_env concurrency timeout retries
  sft: epochs steps batch_size examples_per_pass learning_rate max_tokens trl
  skipsft: steps learning_rate beta
  thoughts: engine|auto|vllm|server|transformers supplied teacher template max_tokens temperature attempts verify max_rejected
    seed
  trl: activation_checkpointing adam_beta1 adam_beta2 adam_epsilon lr_scheduler_type max_grad_norm warmup_steps
    weight_decay
  tuning: method|lora|full rank vision bits
  validation: every examples keep|last|best
  vllm: python tensor_parallel gpu_memory
  top: model revision trust_remote_code precision|auto|float32|bfloat16 seeds image prompt thoughts corpus tuning sft skip_sft
    validation grpo choice scoring evaluate execution vllm server report_to|comet_ml|mlflow|swanlab|tensorboard|trackio|wandb
    dataset report arms parts
  dataset: golds|required|optional fractions group_by limit max_rejected max_pixels pixel_range seed
  scenes: source kind use scenes task|shapes|sums|receipts
  clevr: source kind use path questions|items|color|shape|size|material|counting|all per_attribute
  superclevr: source kind use path questions|list|items|counting|all
  geoqa: source kind use path questions|list|choices
  geometry3k: source kind use path revision choices
  tabmwp: source kind use path problems|1k|all
  gsm8k: source kind use path
  svamp: source kind use path
  aitz: source kind use path domains history
  voc: source kind use path questions|count|point classes
  coco: source kind use path questions|count|point classes
  yolo: source kind use path questions|count|point classes
  table: source kind use columns unused question offer_labels image_root image_optional option_answers label_names coordinates box
    path sheet encoding decimal
  hub: source kind use columns unused question offer_labels image_root image_optional option_answers label_names coordinates box
    name config revision
tables:
  arm_stats: experiment arm checkpoint split mode seeds n accuracy skip_rate mean_thought_tokens mean_tokens
    mean_total_tokens latency_p50 latency_p95 latency_mean timed golds agreement stop_rate format_rate
  arms: experiment arm max_loss
  artifacts: experiment arm seed stage asset key folder parameters parents engine libraries seconds created
  baseline_predictions: experiment seed example_id baseline_completion baseline_answer baseline_correct baseline_tokens
    baseline_skipped baseline_truncated baseline_elicited
  baseline_stats: experiment arm split accuracy mean_tokens
  choices: experiment arm seed example_id p_skip
  dial: experiment arm seed checkpoint split threshold skip_rate accuracy mean_tokens
  example_groups: experiment example_id group_id
  examples: experiment example_id split question answer kind thought image_hash images source_row source_image
    difficulty objects
  experiments: experiment margin token_budget arm baseline
  final_predictions: experiment arm seed checkpoint split mode example_id completion format_ok correct correct_paper
    correct_type skipped truncated prompt_tokens completion_tokens thought_tokens p_skip predicted_answer stopped
    elicited agrees
  gains: experiment arm seed example_id think_completion think_reward think_correct think_tokens
    skip_completion skip_reward skip_correct skip_tokens
  held_out_predictions: experiment arm seed checkpoint split mode example_id completion format_ok correct correct_paper
    correct_type skipped truncated prompt_tokens completion_tokens thought_tokens p_skip predicted_answer stopped
    elicited agrees
  image_copies: experiment image_hash train_image_hash
  latencies: experiment arm seed checkpoint split mode example_id seconds
  leaks: experiment arm seed checkpoint split mode example_id completion
  mode_outcomes: experiment arm seed checkpoint split example_id p_skip skipped correct completion_tokens think_correct
    think_tokens skip_correct skip_tokens held_out_p_skip
  navigation_stats: experiment arm seed checkpoint split mode domain n type_accuracy accuracy accuracy_paper skip_rate
    episodes episode_success goal_progress tokens_per_task
  navigation_steps: experiment arm seed checkpoint split mode domain episode episode_step episode_length correct_type
    correct correct_paper skipped completion_tokens
  out_of_date: experiment stale_reason
  paper_table2: task method published_accuracy accuracy accuracy_paper accuracy_paper_train published_minutes
    grpo_minutes published_length final_tokens
  paper_table3: model method domain published_type_accuracy type_accuracy published_accuracy accuracy accuracy_paper
    published_length tokens_per_task grpo_minutes
  pass_rates: experiment arm example_id pass_rate
  predictions: experiment arm seed checkpoint split mode example_id completion format_ok correct correct_paper
    correct_type skipped truncated prompt_tokens completion_tokens thought_tokens p_skip predicted_answer stopped
    elicited agrees
  rejects: experiment arm seed stage source_row reason
  rollouts: experiment arm seed step example_id mode completion reward skipped correct format_ok truncated
    completion_tokens
  routing_stats: experiment arm checkpoint split seeds n both_right only_think only_skip neither skip_rate accuracy
    think_accuracy skip_accuracy random_accuracy oracle_gap leak_rate lift lift_low lift_high skipped_right
    skipped_wrong_anyway skipped_lost saved_right saved_wrong_anyway saved_lost saved_by_length
  seen_in_training: experiment example_id matched_by
  skip_stats: experiment arm seed checkpoint split mode n accuracy skip_rate mean_tokens format_rate accuracy_paper
    truncated_rate mean_p_skip accuracy_low accuracy_high golds agreement stop_rate
  slice_stats: experiment arm checkpoint split mode column_name value n skip_rate accuracy mean_tokens agreement
    stop_rate
  split_overlap: experiment split image_hash n
  stop_scores: experiment arm seed example_id paragraph p_stop
  stops: experiment arm seed example_id split paragraph tokens characters answer agrees correct settled loss
  tradeoffs: experiment arm seed split method setting estimated n accuracy agreement mean_tokens
  whole_thoughts: experiment arm seed example_id split fitted completion completion_tokens reply_tokens truncated answer
    correct
  thoughts: experiment arm example_id thought origin
  thresholds: experiment arm seed checkpoint split threshold met n skip_rate accuracy mean_tokens
  training_steps: experiment arm seed stage step loss reward kl skip_rate mean_tokens accuracy format_rate
    truncated_rate flat_group_rate seconds
  turns: experiment example_id position role text images
  validation_steps: experiment arm seed stage step n utility accuracy skip_rate mean_tokens format_rate kept
  verdicts: experiment split arm mode baseline_arm baseline_mode n accuracy baseline_accuracy difference difference_low
    difference_high margin verdict n_needed is_headline measure agreement left_out
recipes: clevr-comparison clevr-cpu clevr-routing own-data paper-aitz paper-clevr paper-geoqa paper-gsm8k paper-table2
  paper-table3 quickstart routing smoke smollm3-math sums tabmwp thinking-model word-problems
