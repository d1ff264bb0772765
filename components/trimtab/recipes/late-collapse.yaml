# A small Llama learns FrozenLake in words, and then collapses: as the advantages shrink, the entropy
# bonus outweighs them, and the replies turn to noise. The guard rolls back, and training goes on.
# It downloads nothing. Every key is described in docs/settings.md.
seed: 0

model:
  name: scratch
  scratch:
    layers: 2
    width: 64
    tokens: ["Holes: ", ", ", "none", ". The goal is ", " and "]  # These shorten the prompts.

env:
  name: frozenlake
  view: words
  size: 5
  ice_share: 0.7

prompt:
  history: 0
  system: Lake  # An untrained model cannot read instructions.

rollout:
  max_turns: 12
  max_prompt_tokens: 512
  max_reply_tokens: 8

rewards: {}

tasks:
  train: 2048
  validation: 128
  test: 512

collect:  # Cloning the wins of random play gives a weak warm start, which leaves room for RL.
  source: policy
  tasks: 768
  attempts: 1
  constrained: true
  think_tokens: 0

validate_demos: {}

sft:
  engine: torch
  learning_rate: 3.0e-3
  epochs: 20
  batch_rows: 32

validate_rollouts:
  min_valid_format: 0.8

rl:
  algorithm: cispo
  engine: torch
  learning_rate: 2.0e-4
  advantage:
    norm: mean  # As in Dr. GRPO.
  entropy_coef: 0.015
  kl:
    coef: 0  # Nothing keeps the policy near the reference model.
  env_steps: 30000
  groups: 32
  group_size: 4
  minibatch_rows: 64  # About eight optimiser steps on each rollout.
  recompute_logprobs: false
  diagnostics:
    kl_reference: false
    reasoning_every: 0
  validation:
    every: 5
    temperature: 0.5
  guard:
    action: rollback

evaluate:
  temperature: 0.5

registry:
  name: trimtab-late-collapse

compute:
  tokens_per_pass: 4096
  cache_tokens: 262144
