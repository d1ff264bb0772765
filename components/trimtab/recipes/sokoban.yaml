# ARLArena's settings for Sokoban, for a GPU. This uses text, and `sokoban-vision` pictures.
# Every key is described in docs/settings.md.
seed: 0

model:
  name: Qwen/Qwen3-4B

env:
  name: sokoban

prompt:
  history: 2

rollout:
  max_turns: 15
  max_prompt_tokens: 1024
  max_reply_tokens: 512

rewards: {}

tasks:
  train: 8192
  validation: 128
  test: 512

collect:
  source: policy  # The sizes here and under sft are not from the paper.
  tasks: 1024
  attempts: 4

validate_demos: {}

sft: {}

validate_rollouts: {}

rl:
  algorithm: sampo
  iterations: 200
  learning_rate: 1.0e-6
  groups: 32
  group_size: 8
  minibatch_rows: 64
  validation:
    temperature: 0.7

evaluate:
  temperature: 0.7
  episodes_per_task: 4

registry:
  name: trimtab-sokoban

# The trainer and vLLM share one 80 GB GPU. `trimtab doctor` checks that they fit.
compute:
  precision: bf16
  zero: 2
  offload: optimizer  # With several GPUs, drop this and raise sft.processes and rl.processes.
  activation_checkpointing: true
  tokens_per_pass: 16384

sampler:
  engine: vllm
  command: vllm serve  # Give the full path, since vLLM is installed in its own environment.
