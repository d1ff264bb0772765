# The comparison of `efficiency`, in a workspace of the `sql` recipe, with a third of its steps.
seeds: [11]
budget: {env_steps: 2500}
score_on: test  # There are only 50 validation questions.
baseline: sampo_plus

set:
  rl.engine: torch  # It gives the same update and starts faster.
  rl.validation.every: 4

variants:
  sampo_plus:
    rl: &sampo_plus
      algorithm: sampo_plus
      learning_rate: auto
      # The defaults, in place of the recipe's:
      groups: 16
      minibatch_rows: 64
      passes: 1
      entropy_coef: 0.001
      recompute_logprobs: true
      validation: {every: 10}
  sampo_plus for longer:  # It has about as many steps as the whole recipe.
    budget: {env_steps: 9000}
    rl: *sampo_plus
  sampo:  # The recipe's own settings, with an iteration that fits the budget.
    budget: {iterations: 1}
    rl.groups: 164
  grpo:
    budget: {env_steps: 9000}
    rl:
      algorithm: grpo
      learning_rate: 2.0e-5
      groups: 62
      passes: 1
      kl: {coef: 0}
      # These only save CPU time, since flat groups and certain replies have no gradient.
      filter: {name: variance, rule: min_p, value: 0, drop_zero: true}
      max_reply_prob: 0.98
