# SAMPO with more or fewer optimiser steps on each rollout, in a workspace of the `tiny` recipe.
# As in ARLArena, the mini-batch size is fixed and the rollout size doubles.
seeds: [0, 1, 2]
budget: {env_steps: 60000}
set:
  rl.engine: torch  # It gives the same update and starts faster.
variants:
  low: {rl.groups: 24}
  medium: {rl.groups: 48}
  high: {rl.groups: 96}

# ARLArena's success on ALFWorld, in percent (arXiv 2602.21534).
published: {low: 60.8, medium: 58.38, high: 52.71}
