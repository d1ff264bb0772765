# A vision-language model of 0.2M parameters, randomly initialised, learns 6x6 Sokoban from pixels.
# It downloads nothing. Every key is described in docs/settings.md.
seed: 0

model:
  name: scratch
  scratch:
    width: 64
    tower: {grid: 6, patch: 4}  # One token for each cell.

env:
  name: sokoban
  view: image
  cell_pixels: 4

prompt:
  history: 0  # The picture is the whole state.
  system: Sokoban  # An untrained model cannot read instructions.

rollout:
  max_turns: 15
  max_prompt_tokens: 512
  max_reply_tokens: 8

rewards: {}

tasks:
  train: 4096
  validation: 256
  test: 512

collect:
  source: expert
  tasks: 700
  attempts: 1

validate_demos:
  min_episodes: 8

sft:
  engine: torch
  learning_rate: 2.0e-3
  max_grad_norm: 0.1  # The first, large gradients would keep Adam's later steps small.
  epochs: 3
  batch_rows: 32

validate_rollouts:
  min_valid_format: 0.8

rl:
  algorithm: sampo_plus
  engine: torch
  iterations: 80
  learning_rate: auto
  groups: 32
  group_size: 4
  minibatch_rows: 192
  shuffle: groups
  # Unlike the preset, this recipe trains on every turn and replays every group's best success.
  max_reply_prob: null
  replay:
    max_success: 1.0
  diagnostics:
    kl_reference: false
  validation:
    every: 10
    temperature: 0.5

evaluate:
  temperature: 0.5

registry:
  name: trimtab-tiny-vision

compute:
  tokens_per_pass: 4096
  cache_tokens: 262144

checkpoints:
  time_share: 0.05
