# RAGEN's settings for FrozenLake, for a GPU.
# Every key is described in docs/settings.md.
seed: 0

model:
  name: Qwen/Qwen2.5-0.5B-Instruct

env:
  name: frozenlake
  slippery: true

prompt:
  history: all
  actions_per_turn: 5

rollout:
  max_turns: 5
  max_prompt_tokens: 3200
  max_reply_tokens: 400
  max_actions: 10

rewards: {}

tasks:
  validation: 256
  test: 256

collect:
  source: none

validate_demos: {}

sft: {}

validate_rollouts:
  min_valid_format: 0.0  # RAGEN has no SFT, so RL also teaches the reply format.
  max_truncated: 0.5

rl:
  algorithm: starpo_s
  iterations: 200
  learning_rate: 1.0e-6
  groups: 8
  group_size: 16
  minibatch_rows: 32
  validation:
    temperature: 0.5

evaluate:
  temperature: 0.5
  episodes_per_task: 4

registry:
  name: trimtab-ragen-frozenlake

# The trainer and vLLM share one 80 GB GPU. `trimtab doctor` checks that they fit.
compute:
  precision: bf16
  activation_checkpointing: true
  tokens_per_pass: 8192

sampler:
  engine: vllm
  command: vllm serve  # Give the full path, since vLLM is installed in its own environment.
