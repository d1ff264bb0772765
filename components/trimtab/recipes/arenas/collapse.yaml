# With the guard and without, in a workspace of the `collapse` recipe.
seeds: [1, 2, 3, 4, 5]
set: {rl.engine: torch}  # The same update, and a faster start.
variants:
  unguarded: {rl.guard.action: "off"}
  guarded: {rl.guard.action: rollback}
