# The papers' 15 presets, with their published hyperparameters, in a workspace of the `tiny` recipe.
seeds: [0, 1, 2]
budget: {env_steps: 70000}

set:
  rl.guard.action: "off"
  rl.engine: torch  # It gives the same update and starts faster.
  rl.entropy_coef: 0.02  # At the papers' 0.001, such a small model soon stops exploring.
  rl.validation.every: 10

variants:
  sampo: {rl.algorithm: sampo}
  grpo: {rl.algorithm: grpo}
  grpo_st: {rl.algorithm: grpo_st}
  gspo: {rl.algorithm: gspo}
  cispo: {rl.algorithm: cispo}
  sapo: {rl.algorithm: sapo}
  cispo+mask: {rl.algorithm: cispo+mask}
  sapo+mask: {rl.algorithm: sapo+mask}
  gigpo: {rl.algorithm: gigpo}
  empg: {rl.algorithm: empg}
  dapo_grpo: {rl.algorithm: dapo_grpo}
  dapo_gigpo: {rl.algorithm: dapo_gigpo}
  # These presets train on whole episodes, and the critic's head starts untrained.
  starpo_grpo: {rl.algorithm: starpo_grpo, rl.minibatch_rows: 48}
  starpo_ppo: {rl.algorithm: starpo_ppo, rl.minibatch_rows: 48, rl.critic.learning_rate: 1.0e-3}
  starpo_s: {rl.algorithm: starpo_s, rl.minibatch_rows: 48, rl.critic.learning_rate: 1.0e-3}

tune:
  seed: 100
  choose: {rl.learning_rate: [1.0e-4, 3.0e-4]}
  budget: {env_steps: 15000}

# ARLArena's success on Sokoban with Qwen3-VL-4B, in percent (arXiv 2602.21534).
published:
  {sampo: 88.86, dapo_gigpo: 86.2, grpo: 83.9, gigpo: 82.67, dapo_grpo: 82.4, gspo: 82.22,
   empg: 79.16, grpo_st: 68.73, sapo: 30.25, cispo: 26.02}
