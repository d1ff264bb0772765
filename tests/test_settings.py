import subprocess

import pytest

from helpers import ROOT
from trimtab.errors import TrimtabError
from trimtab.recipes import recipe_names, recipe_text
from trimtab.settings import load_settings
from trimtab.stages.context import pipeline_text, sections_of, stage_names

BASE = "model: {name: scratch}\nenv:\n  name: sokoban\n"


@pytest.fixture
def load(tmp_path):
    def load_text(text, encoding="utf-8"):
        (tmp_path / "params.yaml").write_bytes(text.encode(encoding))
        return load_settings(tmp_path / "params.yaml")

    return load_text


@pytest.mark.parametrize("rate", ["1e-5", "1E-5", "1.0e-05", ".00001", '"1e-5"', "1e-5  # low"])
@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_a_file_reads_as_people_type_it(load, rate, ending, encoding):
    text = (
        f"{BASE}sft:\nrl:\n  learning_rate: {rate}\n  iterations: 1e2\nprompt: {{thinking: no}}\n"
    )
    settings = load(text.replace("\n", ending), encoding)
    assert (settings.rl.learning_rate, settings.rl.iterations) == (1e-5, 100)
    assert settings.prompt.thinking is False


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "rl: {engine: torch, processes: 2}", "rl.engine: torch is one process"),
        (BASE + "sft: {engine: torch}\ncompute: {precision: bf16}", "sft.engine: torch is one"),
        (BASE + "compute: {offload: all}", "'offload: all' needs 'zero: 3'"),
        (BASE + "rl: {max_staleness: 1}\nsampler: {engine: vllm}", "servers that stay awake"),
        (BASE + "sampler: {servers: ['http://a']}", "'servers' needs 'engine: vllm'"),
        (BASE + "sampler: {engine: vllm, servers: [a]}", "should start with http://"),
        (BASE + "sampler: {engine: vllm, servers: ['http://a'], gpus: [1]}", "'gpus' is for"),
        (BASE + "launch: {rl: ' '}", "launch.rl: should be a command"),
        (
            BASE + "rl: {learnig_rate: 1}",
            "rl: unknown key 'learnig_rate'. Did you mean 'learning_rate'?",
        ),
        (BASE + "rl: {lr: 1, num_generations: 4}", "mean 'group_size'?"),
        (BASE + "rl: {lr: 1}", "Did you mean 'learning_rate'?"),
        (BASE + "rl.iterations: 3", "Put 'iterations' inside the section 'rl'."),
        (BASE + "sed: 1", "unknown key 'sed'. Did you mean 'seed'?"),
        (BASE + "  boxs: 2", "env: unknown key 'boxs'. Did you mean 'boxes'?"),
        (BASE + "  boxes: 0", "env.boxes should be greater than or equal to 1, but is 0."),
        (BASE + "rl: {loss: {clip_hi: 1}}", "rl.loss: unknown key 'clip_hi'"),
        (
            BASE + "rl: {group_size: 1}",
            "rl.group_size should be greater than or equal to 2, but is 1.",
        ),
        (BASE + "rl: {learning_rate: -1e-5}", "rl.learning_rate should be greater than 0"),
        (BASE + "rl: {learning_rate: .nan}", "rl.learning_rate should be a finite number"),
        (BASE + "rl: {iterations: true}", "rl: 'iterations' cannot be true"),
        (BASE + "rl: {iterations: 2.5}", "rl.iterations should be a valid integer"),
        (BASE + "rl: {algorithm: sambo}", "unknown algorithm 'sambo'. Did you mean 'sampo'?"),
        (BASE + "rl: {engine: jax}", "rl.engine should be 'deepspeed' or 'torch', but is 'jax'."),
        (BASE + "rl: {loss: {tau_pos: 2}}", "'tau_pos' has no effect on gspo"),
        (BASE + "rl: {loss: gspo}", "rl.loss should be a section"),
        (BASE + "rl: 3", "rl should be a section"),
        (BASE + "prompt: {history: some}", "history should be a valid integer or 'all', but is"),
        (BASE + "rl: {learning_rate: Auto}", "rate should be a valid number or 'auto', but is"),
        (BASE + "sft: {learning_rate: auto}", "rate should be a valid number, but is 'auto'."),
        (BASE + "rl: {replay: {ratio: 1, max_success: 0.1}}", "would replay nothing"),
        (BASE + "rl: {algorithm: SAMPO+}", "Did you mean 'sampo_plus'?"),
        (BASE + "rl: {replay: true}", "cannot be true. It is a section, with the keys ratio,"),
        (BASE + "rl: {lora: true}", "cannot be true. It is a section, with the keys rank,"),
        (BASE + "tasks: {test_share: 0.95}", "leave no task for training"),
        (BASE + "rl:\n  groups: 2\n  groups: 3", 'line 6: found duplicate key "groups"'),
        (BASE + "env: {name: frozenlake}", 'line 4: found duplicate key "env"'),
        (BASE + "rl:\n\tgroups: 2", "Line 5 is indented with a tab."),
        ("seed:\xa00\n" + BASE, "Line 1 has a no-break space."),
        (f"```yaml\n{BASE}```", "Line 1 is a Markdown code fence."),
        (
            BASE.replace("sokoban", "sokobon"),
            "unknown environment 'sokobon'. Did you mean 'sokoban'?",
        ),
        (BASE.replace("scratch", '"models:/a@champion"'), "Name a version"),
        (BASE + "rl: {lora: {targets: experts}}", "targets should be a list in square brackets"),
        ("env: {name: sokoban}", "model is required."),
        ("- a list", "the file should be a section"),
        ("", "model is required."),
    ],
)
def test_bad_settings_are_refused_by_name(load, text, message):
    with pytest.raises(TrimtabError) as refusal:
        load(text)
    assert str(refusal.value).startswith("params.yaml")
    assert message in str(refusal.value)


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_loads_and_has_every_section_that_dvc_tracks(load, name):
    tracked = {section for stage in stage_names() for section in sections_of(stage)}
    assert tracked <= load(recipe_text(name)).model_fields_set


def test_the_checkout_is_committed_as_a_quickstart_workspace():
    def committed(name):
        return subprocess.check_output(["git", "show", f":{name}"], cwd=ROOT, encoding="utf-8")

    assert committed("params.yaml") == recipe_text("quickstart")
    assert committed("dvc.yaml") == pipeline_text()
