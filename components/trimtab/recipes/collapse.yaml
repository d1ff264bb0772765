# Plausible but unstable RL settings, for a small Llama on FrozenLake. With `rl.guard.action: off`
# training collapses within a minute. As configured here, the guard rolls back and it recovers.
# It downloads nothing. Every key is described in docs/settings.md.
seed: 0

model:
  name: scratch
  scratch: {layers: 2, width: 64}

env:
  name: frozenlake

prompt:
  history: 0  # The map is the whole state.
  system: Lake  # An untrained model cannot read instructions.

rollout:
  max_turns: 8
  max_prompt_tokens: 512
  max_reply_tokens: 8

rewards: {}

tasks:
  train: 4096
  validation: 256
  test: 512

collect:
  source: expert
  tasks: 500
  attempts: 1

validate_demos: {}

sft:
  learning_rate: 2.0e-3
  epochs: 5
  batch_rows: 32

validate_rollouts:
  min_valid_format: 0.8

rl:
  algorithm: cispo  # This loss keeps the gradient of clipped tokens.
  learning_rate: 1.0e-3  # Half of the SFT learning rate.
  minibatch_rows: 32  # About 25 optimiser steps on each rollout.
  kl:
    coef: 0  # Nothing keeps the policy near the reference model.
  iterations: 25
  groups: 64
  group_size: 4
  validation:
    every: 5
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
