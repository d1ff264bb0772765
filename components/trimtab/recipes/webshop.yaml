# ARLArena's settings for WebShop, for a GPU. First: trimtab data fetch webshop
# Every key is described in docs/settings.md.
seed: 0

model:
  name: Qwen/Qwen3-4B

env:
  name: webshop
  data: data/webshop
  split: product  # The paper's figures are from lists that overlap: see docs/benchmarks.md.

prompt:
  history: 2
  max_history_characters: 13000
  forbid_cjk: true

rollout:
  max_turns: 15
  max_prompt_tokens: 4096
  max_reply_tokens: 512

rewards: {}

tasks:
  train: 6910
  validation: 128
  test: 500

collect:
  source: policy  # The amounts here and under sft are ours.
  tasks: 1024
  attempts: 4

validate_demos: {}

sft: {}

validate_rollouts: {}

rl:
  algorithm: sampo
  iterations: 200
  learning_rate: 1.0e-6
  groups: 16
  group_size: 8
  minibatch_rows: 128
  advantage:
    norm: mean
  filter:
    warmup: 5
  validation:
    temperature: 0.6

evaluate:
  temperature: 0.6
  episodes_per_task: 4

registry:
  name: trimtab-webshop

# One GPU of 80 GB, on which the trainer and vLLM take turns. `trimtab doctor` checks that it fits.
compute:
  precision: bf16
  zero: 2
  offload: optimizer  # With several GPUs, drop this and raise sft.processes and rl.processes.
  activation_checkpointing: true
  tokens_per_pass: 16384

sampler:
  engine: vllm
  command: vllm serve  # Its path, since vLLM has an environment of its own.
