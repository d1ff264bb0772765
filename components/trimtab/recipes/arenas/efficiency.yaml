# sampo_plus against tuned GRPO with three times the steps, and against tuned SAMPO with equal steps,
# in a workspace of the `tiny` recipe.
seeds: [31, 32, 33, 34, 35]
budget: {env_steps: 80000}
fresh_tasks: 1024
baseline: sampo_plus

set:
  rl.engine: torch  # It gives the same update and starts faster.
  rl.diagnostics.reasoning_every: 0
  rl.validation.every: 15

variants:
  sampo_plus:
    rl:
      algorithm: sampo_plus
      learning_rate: auto
      shuffle: groups
      diagnostics: {kl_reference: false}
      # The defaults, in place of the recipe's:
      groups: 16
      group_size: 8
      minibatch_rows: 64
      entropy_coef: 0.001
  sampo:  # The recipe's own settings.
    tune:
      seed: 100
      choose: {rl.learning_rate: [1.5e-4, 5.0e-4]}
  grpo:
    seeds: [31, 32, 33]
    budget: {env_steps: 240000}
    rl:
      algorithm: grpo
      minibatch_rows: 192
      shuffle: groups
      entropy_coef: 0.02
      kl: {coef: 0}
      diagnostics: {kl_reference: false}
      recompute_logprobs: false  # The local sampler's log-probabilities are the trainer's.
    tune:
      seed: 100
      choose: {rl.learning_rate: [5.0e-5, 1.5e-4], rl.passes: [1, 3]}
      budget: {env_steps: 80000}
