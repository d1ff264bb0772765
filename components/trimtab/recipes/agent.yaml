# Trains an agent of your own, unchanged. As it is, it trains the starter in agent.py on a CPU.
# Replace the five settings that are marked, and try them with `trimtab check-env`.
# Every key is described in docs/settings.md.
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # 1. Your model: a Hugging Face name or a folder.

env:
  name: agent
  run: agent.py:run  # 2. Your agent. For a program, write `command: ./my-agent` in its place.
  check: agent.py:check  # 3. What judges its result.
  tasks: tasks.jsonl  # 4. Your tasks, as JSONL, JSON, CSV or Parquet.

prompt:
  thinking: false

rollout: {}

rewards: {}

tasks:
  validation_share: 0.15
  test_share: 0.25

# The warm start clones the model's own successes. It can also clone your logs, or a teacher.
collect:
  source: policy
  tasks: 64

validate_demos: {}

sft: {}

validate_rollouts: {}

rl:
  iterations: 3  # 5. How long to train. You can raise it later, and training goes on.
  algorithm: sampo_plus
  learning_rate: auto
  shuffle: groups
  diagnostics:
    kl_reference: false  # sampo_plus has no KL term, so it needs no reference model.

evaluate: {}

registry:
  name: my-agent
