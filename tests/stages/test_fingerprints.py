"""Fingerprints equal the first release's, whatever has been added to Trimtab since."""

import shutil

import pytest
from pydantic import create_model

from helpers import ROOT
from trimtab.algorithms.presets import PRESETS
from trimtab.algorithms.settings import LossSettings
from trimtab.envs.sokoban.env import SokobanSettings
from trimtab.recipes import recipe_text
from trimtab.settings import check_settings, parse_yaml
from trimtab.stages.context import Context, stage_names
from trimtab.training.settings import RLSettings
from trimtab.utils import source_hash
from trimtab.utils.hashing import digest
from trimtab.workspace import Workspace

USERS_FILES = {
    "lake.py": "import helper\nfrom trimtab.envs.frozenlake import *\n"
    "class Lake(FrozenLake):\n    class Settings(FrozenLake.Settings):\n        own: int = 1\n",
    "helper.py": "import json\n",
    "pinned_rewards/__init__.py": "from . import more\n",
    "pinned_rewards/more.py": "def reward(episode): return 0\n",
    "data/webshop/items_shuffle_1000.json": "",
    "data/webshop/items_ins_v2_1000.json": "",
    "data/webshop/colour_words.json": "",
}
# Each replaces sections of the `tiny` recipe. Together they use every section that is hashed.
VARIANTS = {
    "gymnasium": {"env": {"name": "gymnasium", "id": "Taxi-v3", "instructions": "Drive."}},
    "openenv": {"env": {"name": "openenv", "instructions": "Play."}},
    "by module": {"env": {"name": "trimtab.envs.frozenlake:FrozenLake"}},
    "users": {
        "env": {"name": "lake.py:Lake", "tasks": "tasks.jsonl"},
        "rewards": {
            "own": {"function": "pinned_rewards.more:reward"},
            "judged": {"judge": {"model": "m", "prompt": "Judge.", "endpoint": "e"}},
        },
        "collect": {"source": "teacher", "teacher": {"model": "m", "endpoint": "e"}},
        "endpoints": {"e": {"url": "http://127.0.0.1:1"}},
        "sft": {"lora": {}},
        "rl": {
            "lora": {},
            "entropy_floor": {},
            "growing_clip": {},
            "loss": {"name": "helper.py:f"},
        },
        "tracking": {"episode_text": False},
    },
}
# What `hash_all_stages` gives under the commit 3cb14b1. A failure here means that an upgrade would
# rerun users' stages. Change a value only when the recipe's own settings have changed.
RELEASED = {
    "alfworld": "b3193e6c8b329101",
    "alfworld-8b": "9a7387c511631878",
    "collapse": "acc2996eddf808b0",
    "math": "2ebeb165c06a9bf8",
    "quickstart": "2a78ae00fe70f65f",
    "ragen-bandit": "233754b2e3647977",
    "ragen-frozenlake": "57ba582807aad13e",
    "ragen-sokoban": "75bd310875c92426",
    "sokoban": "5be7d27ea6188307",
    "tiny": "2ec51e608b09256e",
    "webshop": "86e1707a947118fc",
    "webshop-cpu": "4d04fe31d88a3b12",
    "gymnasium": "839cabf95548fc60",
    "openenv": "adb44f945b20c989",
    "by module": "6cb41e870d7695d3",
    "users": "958e4cb3fd53c0d2",
}


def settings_of(name):
    params = parse_yaml(recipe_text("tiny" if name in VARIANTS else name), name)
    return check_settings(params | VARIANTS.get(name, {}), name)


def hash_all_stages(settings):
    contexts = (
        Context(stage, Workspace(ROOT), settings, hash_file=lambda _: "data")
        for stage in stage_names()
    )
    return digest([context.fingerprint for context in contexts])


def write_users_files(folder):
    for name, text in USERS_FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    write_users_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("name", RELEASED)
def test_fingerprints_are_those_of_the_first_release(name, users_files):
    assert hash_all_stages(settings_of(name)) == RELEASED[name]


def extended(base, **fields):
    """Returns a settings class as a later Trimtab might define it."""
    return create_model(base.__name__, __base__=base, __module__="trimtab.later", **fields)


def test_a_new_setting_changes_a_fingerprint_only_away_from_its_default(monkeypatch):
    loss = extended(LossSettings, new=(int, 1))
    rl = extended(RLSettings, new=(int, 1), loss=(loss, loss()))
    env = extended(SokobanSettings, view=(int, 1))  # Other environments had a `view` already.
    tiny, params = settings_of("tiny"), parse_yaml(recipe_text("tiny"), "tiny")

    def hashed(rl_keys=None, env_keys=None):
        sections = {
            "rl": rl.model_validate(params["rl"] | (rl_keys or {})),
            "env": env.model_validate(params["env"] | (env_keys or {})),
        }
        later = extended(type(tiny), rl=(rl, ...)).model_construct(**(dict(tiny) | sections))
        return hash_all_stages(later)

    def with_loss(value):
        return {"loss": params["rl"].get("loss", {}) | {"new": value}}

    released = RELEASED["tiny"]
    assert hashed() == hashed({"new": 1} | with_loss(1), {"view": 1}) == released
    assert released not in (hashed({"new": 2}), hashed(with_loss(2)), hashed({}, {"view": 2}))

    monkeypatch.setitem(PRESETS["sampo"], "loss", PRESETS["sampo"]["loss"] | {"new": 2})
    assert hashed() == hashed(with_loss(2)) == released != hashed(with_loss(1))


def test_trimtabs_source_is_not_hashed_when_it_lies_beside_the_users_code(tmp_path):
    for name in ("alone", "beside"):
        (tmp_path / name).mkdir()
        write_users_files(tmp_path / name)
    shutil.copytree(ROOT / "components/trimtab/envs", tmp_path / "beside/trimtab/envs")
    alone, beside = (f"{tmp_path / name}/lake.py:Lake" for name in ("alone", "beside"))
    assert source_hash.hash_reference(alone) == source_hash.hash_reference(beside)
