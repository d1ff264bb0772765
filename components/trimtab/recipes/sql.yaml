# SmolLM2-135M answers GeoQuery's questions with SQL: SFT on 40 reference queries, then RL on the
# results alone. First run `trimtab data fetch geoquery`. Every key is described in docs/settings.md.
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: sql

prompt:
  thinking: false
  history: all

rollout:
  max_turns: 3
  max_prompt_tokens: 640
  max_reply_tokens: 72

rewards: {}

tasks:  # All of the official splits.
  train: 550
  validation: 50
  test: 280

collect:
  source: expert
  tasks: 40
  attempts: 1

validate_demos:
  min_episodes: 8

sft:
  learning_rate: 4.0e-4
  epochs: 5
  batch_rows: 16

validate_rollouts:
  min_valid_format: 0.8

rl:
  algorithm: sampo
  engine: deepspeed
  iterations: 3  # Each training question is sampled once.
  learning_rate: 7.0e-5
  groups: 174
  group_size: 8
  minibatch_rows: 32
  passes: 2
  # These settings differ from the paper's SAMPO. With so few rollouts, the model must learn much
  # from each rare success, and little from the many failures, which differ from it in a few tokens.
  loss:
    clip_low: 0.02
    clip_high: 0.5
  advantage:
    clip: [-0.3, 6]
  entropy_coef: 0.0
  kl:
    coef: 0.0
  # These save CPU time:
  filter:  # It drops flat groups, and samples none again.
    name: variance
    rule: min_p
    value: 0.5
  shuffle: groups
  max_reply_prob: 0.98
  recompute_logprobs: false
  diagnostics:
    kl_reference: false
    reasoning_every: 0
  validation:
    every: 1
    temperature: 0.0

evaluate:
  temperature: 0.0

registry:
  name: trimtab-sql

compute:
  device: auto

checkpoints:
  time_share: 0.05
