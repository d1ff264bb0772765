# A Llama of 0.3M parameters, randomly initialised, learns 6x6 Sokoban. It downloads nothing.
# Every key is described in docs/settings.md.
seed: 0

model:
  name: scratch
  scratch:
    tokens: ["######\n#", "#\n#", "#\n######"]  # The outer wall, so that a room takes half the tokens.

env:
  name: sokoban

prompt:
  history: 0  # The board is the whole state.
  system: Sokoban  # An untrained model cannot read instructions.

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
  algorithm: sampo
  engine: deepspeed
  iterations: 200
  learning_rate: 5.0e-4
  groups: 48
  group_size: 4
  minibatch_rows: 384
  # These settings differ from the paper's SAMPO:
  loss:
    clip_low: 0.03  # The paper's bounds are ten times tighter, which suits long replies.
    clip_high: 0.04
  advantage:
    norm: mean  # Dividing by the std would amplify the -0.1 step rewards of failed episodes.
    gamma: 0.9
    format_penalty: 2.0  # Advantages are in units of reward, and a success earns about 10.
  entropy_coef: 0.1  # Raised for the same reason.
  validation:
    every: 20
    temperature: 0.5

evaluate:
  temperature: 0.5

registry:
  name: trimtab-tiny

compute:
  tokens_per_pass: 4096
  cache_tokens: 262144

checkpoints:
  time_share: 0.05
