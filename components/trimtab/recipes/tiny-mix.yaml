# One Llama of 0.3M parameters, randomly initialised, learns Sokoban and FrozenLake together.
# It downloads nothing. Every key is described in docs/settings.md.
seed: 0

model:
  name: scratch
  scratch:
    tokens: ["######\n#", "#\n#", "#\n######"]  # Sokoban's outer wall, so that a room takes half the tokens.

env:
  name: mix
  parts:
    sokoban:
      weight: 2
      env: {name: sokoban}
      prompt: {system: Sokoban}  # An untrained model cannot read instructions.
      rollout: {max_turns: 15}
      collect: {tasks: 1000}
    frozenlake:
      weight: 1
      env: {name: frozenlake}
      prompt: {system: Lake}
      rollout: {max_turns: 10}
      collect: {tasks: 500}

# The sections from here to validate_rollouts apply to each part, where it has no key of its own.
prompt:
  history: 0  # The board is the whole state.

rollout:
  max_prompt_tokens: 512
  max_reply_tokens: 8

rewards: {}

tasks:
  train: 4096
  validation: 256
  test: 1024

collect:
  source: expert
  attempts: 1

validate_demos: {}

validate_rollouts: {}

sft:
  engine: torch
  learning_rate: 1.0e-3
  epochs: 3
  batch_rows: 64

rl:
  algorithm: sampo_plus
  engine: torch
  iterations: 100
  learning_rate: auto
  groups: 33  # 22 of Sokoban and 11 of FrozenLake.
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
    every: 20
    temperature: 0.5

evaluate:
  temperature: 0.5

registry:
  name: trimtab-tiny-mix

compute:
  tokens_per_pass: 4096
  cache_tokens: 262144
