# sampo_plus with the default settings, scored on the test tasks as a recipe's own run is.
# Give the budget with `--env-steps`.
seeds: [31]
score_on: test

variants:
  sampo_plus:
    rl:
      algorithm: sampo_plus
      learning_rate: auto
      shuffle: groups
      diagnostics: {kl_reference: false}
      engine: torch  # It gives the same update and starts faster.
      # The defaults, in place of the recipe's:
      groups: 16
      group_size: 8
      minibatch_rows: 64
      entropy_coef: 0.001
