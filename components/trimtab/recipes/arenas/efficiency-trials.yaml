# sampo_plus with three further ideas, in a workspace of the `tiny` recipe.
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
  branching: {rl.branch: true}
  with the expert: {rl.replay.expert: true}
  with the expert, from a prefix: {rl.replay.expert: true, rl.expert_prefix: true}
  128 tasks: {rl.task_pool: 128}
  128 tasks, skipping flat ones: {rl.task_pool: 128, rl.skip_flat_tasks: true}
