# The `tiny` recipe's warm start, and RL settings that a hopeful user might choose. It falls apart
# within minutes with `rl.guard.action: off`. As it stands, the guard brings it back.
seed: 0

model:
  name: scratch
  scratch:
    tokens: ["######\n#", "#\n#", "#\n######"]  # The outer wall, so that a room takes half the tokens.

env:
  name: sokoban

prompt:
  history: 0  # The board is the whole state.
  system: Sokoban  # A new model cannot read rules.

rollout:
  max_turns: 15
  max_prompt_tokens: 512
  max_reply_tokens: 8

rewards: {}

tasks:
  train: 8192
  validation: 512
  test: 512

collect:
  source: expert
  tasks: 1000
  attempts: 1

validate_demos:
  min_episodes: 8

sft:
  learning_rate: 1.0e-3
  epochs: 3
  batch_rows: 64

validate_rollouts:
  min_valid_format: 0.8

rl:
  algorithm: cispo  # A tolerant loss,
  learning_rate: 5.0e-4  # a high rate,
  minibatch_rows: 40  # about 30 steps on each rollout,
  kl:
    coef: 0  # and nothing to hold the policy near its start.
  iterations: 40
  groups: 16
  group_size: 8
  validation:
    every: 10
    temperature: 0.5
  guard:
    action: rollback

evaluate:
  temperature: 0.5

registry:
  name: trimtab-collapse

compute:
  tokens_per_pass: 4096
  cache_tokens: 262144

checkpoints:
  time_share: 0.05
