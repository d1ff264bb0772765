"""Pins what a checkpoint stores, so that those of earlier releases keep resuming."""

import json

import pytest
import torch

from helpers import make_policy
from loops import finish
from trimtab.models.critic import Critic
from trimtab.models.lora import add_adapters
from trimtab.models.settings import LoraSettings
from trimtab.training.engines.base import make_engine
from trimtab.training.settings import RLSettings
from trimtab.training.state import RLState

STATE_JSON = {
    "iteration": 6,
    "reviewed": 5,
    "task_cursor": 48,
    "env_steps": 700,
    "best": {"iteration": 2, "by_task": {"a": {"success": 1, "reward": 1, "valid_format": 1}}},
    "switches": {"entropy_floor": 0.4, "entropy_bonus": 0.02, "baseline": 0.3},
    "switches_at_anchor": {"entropy_floor": 0.4, "entropy_bonus": 0.01, "baseline": 0.2},
    "guard": {
        "anchor": 4,
        "rollbacks": 1,
        "rolled_back_at": 5,
        "entropy_floor": 0.4,
        "announced": ["plateau"],
    },
    "ending": {"kind": "stall", "text": "Stalled."},
    "records": [{"iteration": 1}],
    "observations": [7],
}


def test_a_stored_state_is_read_and_written_back_unchanged():
    state = RLState.model_validate(STATE_JSON)
    assert state.guard.last_good_checkpoint == 4
    assert (state.schedules.baseline, state.last_good_schedules.baseline) == (0.3, 0.2)
    assert state.model_dump(mode="json", by_alias=True, exclude_unset=True) == STATE_JSON


def test_a_run_writes_the_stored_folder_names_and_keys(make_loop):
    finish(loop := make_loop(algorithm="starpo_ppo", iterations=1))
    folder = loop.checkpoints.folder
    assert {"anchor-0", "best-0", "step-00000001"} <= {path.name for path in folder.iterdir()}
    step = folder / "step-00000001"
    files = {str(path.relative_to(step)) for path in step.rglob("*.*")}
    assert files == {"engine.pt", "critic/engine.pt", "state.json", "layout.json", "sizes.json"}
    stored = json.loads((step / "state.json").read_text())
    assert stored.keys() == {"format_version", *STATE_JSON, "task_ids"}
    assert stored["guard"].keys() == STATE_JSON["guard"].keys()


@pytest.mark.parametrize(
    ("engine_name", "file", "section", "prefix"),
    [
        ("torch", "engine.pt", "model", ""),
        ("deepspeed", "deepspeed/mp_rank_00_model_states.pt", "module", "scorer."),
    ],
)
@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("policy", "model.lm_head.weight"),
        ("critic", "head.bias"),
        # Adapters are loaded without a strict check, so a changed key would lose them silently.
        ("lora", "model.model.layers.0.self_attn.q_proj.lora_A.default.weight"),
    ],
)
def test_parameters_keep_their_keys(tmp_path, engine_name, file, section, prefix, kind, key):
    policy = make_policy()
    if kind == "lora":
        add_adapters(policy.model, LoraSettings(), 0)
    module = Critic(policy.logprob_model) if kind == "critic" else policy.logprob_model
    engine = make_engine(module, RLSettings(engine=engine_name))
    engine.save(tmp_path)
    engine.close()
    assert prefix + key in torch.load(tmp_path / file, weights_only=False)[section]
