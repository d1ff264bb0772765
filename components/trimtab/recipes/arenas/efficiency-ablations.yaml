# sampo_plus without each of its parts, and with the expert, in a workspace of the `tiny` recipe.
seeds: [21, 22, 23]
budget: {env_steps: 40000}
fresh_tasks: 1024
baseline: sampo_plus

set:
  rl:
    algorithm: sampo_plus
    learning_rate: auto
    shuffle: groups
    diagnostics: {kl_reference: false, reasoning_every: 0}
    engine: torch  # It gives the same update and starts faster.
    validation: {every: 100}  # Only the first and the last policy.
    # The defaults, in place of the recipe's:
    groups: 16
    group_size: 8
    minibatch_rows: 64
    entropy_coef: 0.001

variants:
  sampo_plus: {}
  no replay: {rl.replay.ratio: 0}
  replay of easy groups too: {rl.replay.max_success: 1}
  training on likely replies too: {rl.max_reply_prob: null}
  no graph credit: {rl.advantage.name: grpo}
  the paper's clip range: {rl.loss: {clip_by_length: false, clip_low: 0.003, clip_high: 0.004}}
  the recipe's fixed rate: {rl.learning_rate: 5.0e-4}
  with the expert: {rl.replay.expert: true}
