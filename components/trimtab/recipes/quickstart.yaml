# SmolLM2-135M learns FrozenLake: SFT on its own successful episodes, then RL with SAMPO.
# Every key is described in docs/settings.md.
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: frozenlake
  view: words

prompt:
  history: 0  # Turns with the same observation then share their prompt, which saves CPU time.

rollout:
  max_turns: 10
  max_prompt_tokens: 512
  max_reply_tokens: 14

rewards: {}

tasks:
  train: 2048
  validation: 128
  test: 512

collect:
  source: policy
  tasks: 384
  attempts: 4
  constrained: true  # The base model cannot follow the reply format yet.
  think_tokens: 0
  temperature: 4.0  # A high temperature makes it try every direction.

validate_demos:
  min_episodes: 8

sft:
  learning_rate: 1.5e-4
  epochs: 1
  batch_rows: 40

validate_rollouts:
  min_valid_format: 0.8

rl:
  algorithm: sampo
  engine: deepspeed
  iterations: 16
  learning_rate: 1.0e-5
  groups: 12
  group_size: 4
  minibatch_rows: 64
  # These settings differ from the paper's SAMPO:
  loss:
    clip_low: 0.03  # The paper's bounds are ten times tighter, which suits long replies.
    clip_high: 0.04
  advantage:
    norm: mean  # Otherwise a slightly shorter win counts as much as avoiding a hole.
  kl:
    coef: 0.05
  validation:
    every: 4
    temperature: 0.5

evaluate:
  temperature: 0.5

registry:
  name: trimtab-agent

compute:
  device: auto

checkpoints:
  time_share: 0.05
