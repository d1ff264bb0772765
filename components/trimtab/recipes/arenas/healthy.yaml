# Five stable runs that should not trigger the guard, in a workspace of the `tiny` recipe.
seeds: [0, 1, 2, 3, 4]
budget: {env_steps: 60000}
set:
  rl.engine: torch  # It gives the same update and starts faster.
variants:
  sampo: {}
