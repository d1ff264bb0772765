# To run it: trimtab init desk && cp examples/support_desk/*.* desk && cd desk && trimtab run
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: desk.py:SupportDesk
  tasks: tasks.jsonl
  # customer_model: my-model  # A model at endpoints.customer simulates the customer.

prompt:
  thinking: false

rollout:
  max_turns: 4
  max_prompt_tokens: 768
  max_reply_tokens: 48

rewards:
  checked: {weight: 0.2}
  wordy: {function: "rewards.py:wordy", per: turn, weight: -0.05}
  # polite:
  #   weight: 0.3
  #   judge: {model: my-model, prompt: How polite and clear is the support agent?}

# endpoints:
#   judge: {url: "http://127.0.0.1:8000/v1", api_key_env: JUDGE_KEY}
#   customer: {url: "http://127.0.0.1:8000/v1"}

tasks:
  validation_share: 0.15
  test_share: 0.25

collect:
  source: expert
  attempts: 1

validate_demos: {}

sft:
  learning_rate: 2.0e-4
  epochs: 2
  batch_rows: 8

validate_rollouts:
  groups: 8

rl:
  iterations: 4
  learning_rate: 1.0e-5
  groups: 4
  group_size: 4
  loss: {clip_low: 0.03, clip_high: 0.04}

evaluate: {}

registry:
  name: support-desk
