# Runs with and without the guard, in a workspace of the `collapse` recipe.
seeds: [1, 2, 3, 4, 5]
set: {rl.engine: torch}  # It gives the same update and starts faster.
variants:
  unguarded: {rl.guard.action: "off"}
  guarded: {rl.guard.action: rollback}
