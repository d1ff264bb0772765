seed: 0
model: {name: scratch}
env: {name: sokoban}
tasks: {train: 256, validation: 32, test: 32, split_by: room}
prompt: {history: 0, system: Sokoban}
rollout: {max_turns: 12, max_reply_tokens: 8, max_prompt_tokens: 64}
collect: {tasks: 128, attempts: 4, constrained: true, think_tokens: 0, temperature: 2}
validate_demos: {}
validate_rollouts:
evaluate: {}
sft: {learning_rate: 3e-3, epochs: 6, batch_rows: 32}
rl: {iterations: 3, learning_rate: 3e-4, groups: 8, group_size: 4}
