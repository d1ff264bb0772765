# SmolLM2-135M learns to drive agent.py: SFT on 40 logged answers, then RL on the results alone.
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: agent
  run: agent.py:run
  check: agent.py:check
  tasks: tasks.jsonl
  data: [data/geoquery]

prompt:
  thinking: false

rollout:
  max_prompt_tokens: 640
  max_reply_tokens: 72

rewards: {}

tasks:
  test: 280

collect:
  source: logs
  logs: logs.jsonl

validate_demos: {}

# The settings from here on are those of the `sql` recipe, which explains them.
sft:
  learning_rate: 4.0e-4
  epochs: 5

validate_rollouts: {}

rl:
  iterations: 3
  learning_rate: 7.0e-5
  groups: 174
  minibatch_rows: 32
  passes: 2
  loss: {clip_low: 0.02, clip_high: 0.5}
  advantage: {clip: [-0.3, 6]}
  entropy_coef: 0.0
  kl: {coef: 0.0}
  filter: {name: variance, rule: min_p, value: 0.5}
  shuffle: groups
  max_reply_prob: 0.98
  recompute_logprobs: false
  diagnostics: {kl_reference: false, reasoning_every: 0}
  validation: {every: 1, temperature: 0.0}

evaluate:
  temperature: 0.0

registry:
  name: sql-agent
