# Five runs that the guard should leave alone, in a workspace of the `tiny` recipe.
seeds: [0, 1, 2, 3, 4]
budget: {env_steps: 60000}
set:
  rl.engine: torch  # The same update, and a faster start.
variants:
  sampo: {}
