# The comparison of `efficiency`, in a workspace of the `sql` recipe, with a fifth of its steps.
seeds: [11]
budget: {env_steps: 2000}
score_on: test  # There are only 50 validation questions.
baseline: sampo_plus

set:
  rl.engine: torch  # It gives the same update and starts faster.
  rl.validation.every: 100  # Only the first and the last policy.

variants:
  sampo_plus:
    rl:
      algorithm: sampo_plus
      learning_rate: auto
      groups: 32
      group_size: 4
      minibatch_rows: 192
      shuffle: groups
      diagnostics: {kl_reference: false}
      # The defaults, in place of the recipe's:
      entropy_coef: 0.001
      passes: 1
      max_reply_prob: null
      recompute_logprobs: true
  sampo:  # The recipe's own settings, with an iteration that fits the budget.
    budget: {iterations: 1}
    rl: {groups: 120}
  grpo:
    budget: {env_steps: 6000}
    rl:
      algorithm: grpo
      learning_rate: 2.0e-5
      groups: 64
      passes: 1
      kl: {coef: 0}
      # Flat groups have no gradient, so this only saves CPU time.
      filter: {name: variance, rule: min_p, value: 0, drop_zero: true}
