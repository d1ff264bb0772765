# ARLArena's settings for maths with Python, for a GPU. First: trimtab data fetch math
# Every key is described in docs/settings.md.
seed: 0

model:
  name: Qwen/Qwen3-4B-Base

env:
  name: math
  tasks:
    train: data/math/train_new.parquet
    validation: data/math/aime.parquet
    test: data/math/aime25.parquet

prompt: {}

rollout:
  max_turns: 5
  max_prompt_tokens: 8192
  max_reply_tokens: 4096

rewards: {}

tasks:
  train: 8523
  validation: 30
  test: 30

collect:
  source: none

validate_demos: {}

sft: {}

validate_rollouts:
  min_valid_format: 0.3  # A base model has many void turns.
  max_truncated: 0.3

rl:
  algorithm: gspo  # The paper has no SAMPO run on maths.
  iterations: 283  # 17 epochs over the problems.
  learning_rate: 1.0e-6
  groups: 512
  group_size: 5
  minibatch_rows: 128
  loss:
    clip_low: 0.0003
    clip_high: 0.0004
  advantage:
    stats_over: episode
    format_penalty: 0.0  # A void turn is masked instead.
  kl:
    coef: 0.0
  entropy_coef: 0.0
  validation:
    temperature: 0.6
    episodes_per_task: 4

evaluate:
  temperature: 0.6
  episodes_per_task: 4

registry:
  name: trimtab-math

# The trainer and vLLM share one 80 GB GPU. `trimtab doctor` checks that they fit.
compute:
  precision: bf16
  zero: 2
  offload: optimizer  # With several GPUs, drop this and raise sft.processes and rl.processes.
  activation_checkpointing: true
  tokens_per_pass: 16384

sampler:
  engine: vllm
  command: vllm serve  # Give the full path, since vLLM is installed in its own environment.
