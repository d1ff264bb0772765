# ARLArena's settings for ALFWorld with Qwen3-8B, for a machine with 8 GPUs of 80 GB.
# First: make extras; trimtab data fetch alfworld
# Every key is described in docs/settings.md.
seed: 0

model:
  name: Qwen/Qwen3-8B

env:
  name: alfworld
  data: data/alfworld

prompt:
  history: 2
  forbid_cjk: true

rollout:
  max_turns: 50
  max_prompt_tokens: 2048
  max_reply_tokens: 512

rewards: {}

tasks:
  train: 3553
  validation: 128  # From valid_seen, the split that the paper reports.
  test: 134  # All of valid_unseen.

collect:
  source: policy  # The sizes here and under sft are not from the paper.
  tasks: 1024
  attempts: 4

validate_demos: {}

sft:
  processes: 8
  batch_rows: 64

validate_rollouts: {}

rl:
  algorithm: sampo
  processes: 6
  max_staleness: 0  # As published. 1 runs rollouts and training asynchronously.
  iterations: 200
  learning_rate: 1.0e-6
  groups: 16
  group_size: 8
  minibatch_rows: 256
  filter:
    warmup: 15
  validation:
    temperature: 0.6

evaluate:
  temperature: 0.6
  episodes_per_task: 4

registry:
  name: trimtab-alfworld-8b

# In RL the trainer uses GPUs 0 to 5, and two vLLM servers use 6 and 7. SFT uses all eight.
compute:
  precision: bf16
  zero: 3
  activation_checkpointing: true
  tokens_per_pass: 16384

sampler:
  engine: vllm
  command: vllm serve  # Give the full path, since vLLM is installed in its own environment.
  gpus: [6, 7]
  folder: /dev/shm  # Each weight update writes 16 GB here.
