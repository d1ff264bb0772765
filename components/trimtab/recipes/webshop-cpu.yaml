# SmolLM2-135M learns WebShop on two cores, from shortened pages. First: trimtab data fetch webshop
# Every key is described in docs/settings.md.
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: webshop
  data: data/webshop
  split: product
  goals_per_product: 3
  view: compact
  page_size: 3

prompt:
  history: 0  # The compact view shows what has been chosen.
  thinking: false
  system: Buy what is asked for.

rollout:
  max_turns: 6
  max_prompt_tokens: 768
  max_reply_tokens: 56

rewards: {}

tasks:
  train: 1024
  validation: 32
  test: 128
  validation_share: 0.1
  test_share: 0.2

collect:
  source: expert
  tasks: 144
  attempts: 1

validate_demos: {}

sft:
  learning_rate: 2.0e-4
  epochs: 1
  batch_rows: 8

validate_rollouts:
  groups: 8

rl:
  algorithm: sampo
  iterations: 6
  learning_rate: 1.0e-5
  groups: 6
  group_size: 4
  minibatch_rows: 48
  loss:
    clip_low: 0.03  # The paper's bounds are ten times tighter, which suits long replies.
    clip_high: 0.04
  advantage:
    norm: mean
  filter:
    max_rounds: 2
  kl:
    coef: 0.05
  validation:
    every: 3
    temperature: 0.6

evaluate:
  temperature: 0.6

registry:
  name: trimtab-webshop-cpu
