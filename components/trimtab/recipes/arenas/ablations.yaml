# SAMPO without each part of its recipe, in a workspace of the `tiny` recipe.
seeds: [0, 1, 2]
budget: {env_steps: 60000}
set:
  rl.engine: torch  # It gives the same update and starts faster.
variants:
  whole recipe: {}
  no cloning: {collect.source: none}
  no format penalty: {rl.advantage.format_penalty: 0}
  no KL: {rl.kl.coef: 0}
