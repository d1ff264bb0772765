# Runs with and without the guard, in a workspace of the `late-collapse` recipe.
seeds: [1, 2, 3, 4, 5, 6]
baseline: unguarded
variants:
  unguarded: {rl.guard.action: "off"}
  guarded: {rl.guard.action: rollback}
