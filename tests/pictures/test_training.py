"""A tiny vision-language model through every stage, from an environment and from an agent."""

import json
import re

import pytest

import picture_helpers
import trimtab
from picture_helpers import BLUE, RED, b64, plain
from trimtab.datasets.storage import read_episodes
from trimtab.errors import DataError, SettingsError
from trimtab.pyfunc import PyfuncModel
from trimtab.tracking.stored_episodes import read_stored

SMALL = {
    "model": {"name": "scratch", "scratch": {"layers": 1, "width": 32, "tower": {"grid": 3}}},
    "validate_rollouts": {
        "groups": 2,
        "min_valid_format": 0,
        "min_contrast": 0,
        "max_truncated": 1,
    },
    "rl": {"engine": "torch", "iterations": 2, "groups": 2, "filter": {"name": "none"}},
    "compute": {"device": "cpu"},
}
COLOURS = ("red", "blue")


def test_an_environments_pictures_go_from_the_demonstrations_to_the_report(tmp_path):
    settings = SMALL | {
        "env": {"name": "frozenlake", "size": 3, "view": "image", "cell_pixels": 4},
        "prompt": {"history": 1, "system": "Lake"},
        "rollout": {"max_turns": 3, "max_reply_tokens": 8},
        "tasks": {"train": 24, "validation": 4, "test": 4},
        "collect": {"source": "expert", "attempts": 1},
        "sft": {"engine": "torch", "learning_rate": 1e-2, "epochs": 8, "batch_rows": 16},
    }
    result = trimtab.train(settings, output_dir=tmp_path)
    assert all(
        each.turns[0].images for each in read_episodes(tmp_path / "data/demos/episodes.parquet")
    )
    assert result.evaluation["observations"]["distinct"] >= 4
    page = (tmp_path / "reports/index.html").read_text()
    tested = read_stored(tmp_path / "reports/episodes.jsonl")
    assert all(episode.images[0].to_data_url() in page for episode in tested)
    assert trimtab.Agent.load(result.model).play().turns[0].images[0].width == 12


@pytest.fixture(scope="module")
def colour_namer(tmp_path_factory):
    """Trains an agent whose requests differ only in their pixels, from logs that list files."""
    folder = tmp_path_factory.mktemp("colours")
    tasks = [{"colour": COLOURS[side % 2], "side": side} for side in range(8, 48)]
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    logs = []
    for side in range(50, 66):
        plain(colour := COLOURS[side % 2], (side, side)).save(folder / f"{side}.webp")
        messages = [["user", "Colour?<image>"], ["assistant", colour]]
        logs.append({"messages": messages, "images": [f"{side}.webp"]})
    (folder / "logs.jsonl").write_text("\n".join(map(json.dumps, logs)))
    run = f"{picture_helpers.__file__}:name_the_colour"
    settings = SMALL | {
        "model": SMALL["model"] | {"scratch": SMALL["model"]["scratch"] | {"tokens": COLOURS}},
        "env": {"name": "agent", "run": run, "tasks": folder / "tasks.jsonl"},
        "prompt": {"thinking": False},
        "rollout": {"max_turns": 1, "max_reply_tokens": 4},
        "tasks": {
            "train": 8,
            "validation": 2,
            "test": 6,
            "validation_share": 0.2,
            "test_share": 0.3,
        },
        "collect": {"source": "logs", "logs": folder / "logs.jsonl"},
        "sft": {"engine": "torch", "learning_rate": 5e-3, "epochs": 60, "batch_rows": 16},
        "workers": {"episodes": 1},
    }
    return trimtab.train(settings, output_dir=folder / "run")


def test_an_agent_learns_to_tell_its_pictures_apart(colour_namer):
    assert colour_namer.evaluation["sft"]["success"] == 1


def test_a_trained_model_takes_pictures_in_every_form(colour_namer):
    agent = trimtab.Agent.load(colour_namer.model)
    assert [agent.reply("Colour?", images=[plain(name)]) for name in COLOURS] == list(COLOURS)

    def record(url):
        parts = [
            {"type": "text", "text": "Colour?"},
            {"type": "image_url", "image_url": {"url": url}},
        ]
        return {"messages": [{"role": "user", "content": parts}]}

    model = PyfuncModel(agent)
    assert model.predict([record(each.to_data_url()) for each in (RED, BLUE)]) == list(COLOURS)
    for url, cause in ((b64(b"junk"), "corrupt"), (picture_helpers.__file__, "not valid base64")):
        with pytest.raises(DataError, match=cause):
            model.predict(record(url))
    assert agent.reply("Colour?", images=[BLUE.to_data_url()]) == "blue"
    for empty in (None, float("nan"), []):
        assert model.predict(record(RED.to_data_url()) | {"images": empty}) == ["red"]
    for key, pictures in (("images", [b64(RED.png)]), ("image", plain("red"))):
        with pytest.raises(DataError, match="beside its 'messages'"):
            model.predict({"messages": [{"role": "user", "content": "Colour?"}], key: pictures})
    for chat in (plain("red"), trimtab.Observation("Colour?", images=[RED])):
        with pytest.raises(DataError, match="Pass pictures as `images`"):
            agent.reply(chat)


def test_an_environment_that_declares_pictures_refuses_a_text_model(tmp_path):
    settings = {"model": {"name": "scratch"}, "env": {"name": f"{picture_helpers.__file__}:Camera"}}
    with pytest.raises(SettingsError, match=re.escape("has no vision tower")):
        trimtab.train(settings, output_dir=tmp_path)
