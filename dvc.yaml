# The stage graph. `dvc repro` and `trimtab run` both follow it.
stages:
  # Checks params.yaml, and hashes the code and the user's files that each stage depends on.
  # It runs every time, in about a second. A stage reruns only if its own hash changed.
  fingerprint:
    cmd: trimtab stage fingerprint
    always_changed: true
    outs:
      - .trimtab/fingerprints: {cache: false, persist: true}

  tasks:
    cmd: trimtab stage tasks
    params: [env, tasks]
    deps:
      - .trimtab/fingerprints/tasks.json
    outs:
      - data/tasks/train.jsonl
      - data/tasks/validation.jsonl
      - data/tasks/test.jsonl

  collect:
    cmd: trimtab stage collect
    params: [seed, model, env, prompt, rollout, rewards, collect]
    deps:
      - .trimtab/fingerprints/collect.json
      - data/tasks/train.jsonl
    outs:
      - data/demos/episodes.parquet
      - reports/rejected_logs.jsonl
    metrics:
      - reports/collect.json

  validate_demos:
    cmd: trimtab stage validate_demos
    params: [model, prompt, rollout, collect, validate_demos]
    deps:
      - .trimtab/fingerprints/validate_demos.json
      - data/demos/episodes.parquet
      - data/tasks/validation.jsonl
      - data/tasks/test.jsonl
    outs:
      - reports/validation/demos/verdict.json
      - reports/validation/demos/docs

  sft:
    cmd: trimtab stage sft
    params: [seed, model, env, prompt, rollout, sft]
    deps:
      - .trimtab/fingerprints/sft.json
      - data/demos/episodes.parquet
      - reports/validation/demos/verdict.json
    outs:
      - models/sft

  validate_rollouts:
    cmd: trimtab stage validate_rollouts
    params: [seed, env, prompt, rollout, rewards, validate_rollouts]
    deps:
      - .trimtab/fingerprints/validate_rollouts.json
      - data/tasks/train.jsonl
      - models/sft
    outs:
      - reports/validation/rollouts/verdict.json
      - reports/validation/rollouts/docs

  rl:
    cmd: trimtab stage rl
    params: [seed, env, prompt, rollout, rewards, rl]
    deps:
      - .trimtab/fingerprints/rl.json
      - data/tasks/train.jsonl
      - data/tasks/validation.jsonl
      - models/sft
      - reports/validation/rollouts/verdict.json
    outs:
      - models/rl
      - reports/rl.jsonl
      - data/rl_observations.json
    metrics:
      - reports/rl_summary.json
    plots:
      - reports/plots: {x: iteration}

  evaluate:
    cmd: trimtab stage evaluate
    params: [seed, model, env, prompt, rollout, rewards, evaluate]
    deps:
      - .trimtab/fingerprints/evaluate.json
      - data/tasks/test.jsonl
      - data/demos/episodes.parquet
      - data/rl_observations.json
      - models/sft
      - models/rl
      - reports/rl.jsonl
    outs:
      - reports/index.html
      - reports/episodes.jsonl
    metrics:
      - reports/evaluation.json
