# Twenty stable runs that should not trigger the guard, in a workspace of the `late-collapse` recipe.
seeds: [31, 32, 33, 34, 35]
budget: {env_steps: 20000}
fresh_tasks: 128
set:
  rl.entropy_coef: 0.001  # The papers' value.
  rl.diagnostics.kl_reference: true
  rl.learning_rate: 4.0e-4
  rl.groups: 16
  rl.validation.every: 4
variants:
  grpo: {rl.algorithm: grpo}
  sampo: {rl.algorithm: sampo, rl.learning_rate: 8.0e-4, rl.env_steps: 28000}
  sampo_plus: {rl.algorithm: sampo_plus, rl.learning_rate: auto, rl.recompute_logprobs: true}
  gigpo on slippery ice: {rl.algorithm: gigpo, env.slippery: true}
