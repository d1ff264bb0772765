"""Pictures on their way from an environment to prompts, endpoints and stored files."""

import json
import re
from dataclasses import replace
from itertools import islice

import pyarrow.parquet as pq
import pytest

import picture_helpers
from helpers import LIMITS, always, lake_task, make_env, rollouts_for, scripted, tagged
from picture_helpers import BLUE, RED, noise
from reports import page_of
from servers import completion, serving
from trimtab.callbacks import Callback
from trimtab.chat.formats import TagFormat
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tool_calls import write_calls
from trimtab.datasets import demonstrations
from trimtab.datasets.replay import hash_demo
from trimtab.datasets.settings import DemoThresholds
from trimtab.datasets.storage import read_episodes, write_episodes
from trimtab.datasets.validation import DemoSuite
from trimtab.envs import frozenlake, sprites
from trimtab.envs.sokoban import env as sokoban
from trimtab.episodes import Group, Task, ToolCall, turns_of
from trimtab.errors import DataError, ImageError, TrimtabError
from trimtab.evaluation import results
from trimtab.evaluation.contamination import count_contamination, observation_hashes
from trimtab.images import Image, image_part, images_of, pieces_of
from trimtab.rollout.actors import EndpointActor
from trimtab.rollout.rewards import Judge
from trimtab.rollout.settings import CollectSettings, JudgeSettings
from trimtab.tracking import thumbnails
from trimtab.tracking.stored_episodes import read_stored, to_stored, write_stored
from trimtab.utils.http import ChatClient, Client
from trimtab.utils.settings import Endpoint
from trimtab_flows.cli import episodes as episodes_command
from trimtab_flows.cli import play as play_command

LAKE, TASK = {"name": "frozenlake", "view": "image", "cell_pixels": 4}, lake_task("P__G O___")
CAMERA = {"name": f"{picture_helpers.__file__}:Camera"}
TOOLS = PromptSettings(format="tools")


def walk(history=2, action="right", task=TASK):
    rollouts = rollouts_for(LAKE, PromptSettings(history=history))
    return rollouts.rollout_one(always(tagged(action)), task, 0)


@pytest.fixture(scope="module")
def photos():
    calls = write_calls("", [ToolCall("photo", {"colour": name}) for name in ("red", "blue")])
    task = Task("red", {"colour": "red"})
    return rollouts_for(CAMERA, TOOLS).rollout_one(scripted(calls, "Seen."), task, 0)


@pytest.mark.parametrize("module", [sokoban, frozenlake])
@pytest.mark.parametrize("pixels", [1, 4, 7, 16])
def test_every_sprite_looks_different_at_any_size(module, pixels):
    drawn = {sprites.draw(symbol, module._SPRITES, pixels) for symbol, _ in module._SPRITES}
    assert len(drawn) == len(module._SPRITES)


def test_a_room_is_drawn_cell_for_cell_and_told_in_no_words():
    env = make_env(name="sokoban", view="image", cell_pixels=8)
    assert env.shows_images
    for task in islice(env.tasks(), 3):
        observation = env.reset(task, 0)
        picture = observation.images[0].to_pil()
        assert (observation.text, picture.size) == ("", (48, 48))
        for row, line in enumerate(task.data["board"].split()):
            for column, symbol in enumerate(line):
                cell = picture.crop((8 * column, 8 * row, 8 * column + 8, 8 * row + 8))
                assert Image.of(cell) == sprites.draw(symbol, sokoban._SPRITES, 8)


@pytest.mark.parametrize(("history", "first"), [(0, 2), (1, 1), ("all", 0)])
def test_a_prompt_has_the_pictures_of_its_history(history, first):
    turns = walk(history).turns
    assert images_of(turns[2].messages) == [turn.images[0] for turn in turns[first:]]


def test_states_observations_and_demonstrations_differ_by_their_pictures():
    moved, stuck = walk(), walk(action="up")
    assert [len({turn.state_key for turn in each.turns}) for each in (moved, stuck)] == [3, 1]
    counts = count_contamination([moved], observation_hashes([stuck]))
    assert counts == {"distinct": 3, "also_in_training": 1}
    other = replace(walk(task=lake_task("P__G _O__")), task_id=moved.task_id)
    assert hash_demo(moved) != hash_demo(other)
    causes = [next(to_stored([Group(TASK, (each,))], True)).causes for each in (moved, stuck)]
    assert [list(map(str, each)) for each in causes] == [[], ["repeated_action"]]


def test_tools_return_pictures(photos):
    results = [pieces_of(message["content"]) for message in photos.turns[1].messages[-2:]]
    assert results == [["Taken.", RED], [BLUE]]
    assert photos.turns[1].images == (RED, BLUE)


def test_a_corrupt_picture_costs_its_episode_alone():
    rollouts = rollouts_for(CAMERA, TOOLS, max_error_share=1.0)
    groups = rollouts.rollout(always("Seen."), make_env(**CAMERA).tasks(), 1, 0)
    assert [len(group.episodes) for group in groups] == [1, 0, 1]
    assert "a picture is corrupt" in groups[1].errors[0].error


def test_a_corrupt_file_is_named(tmp_path):
    (path := tmp_path / "cut.png").write_bytes(RED.png[:50])
    with pytest.raises(ImageError, match=r"is corrupt.*cut\.png"):
        Image.of(path)


def test_a_corrupt_picture_in_a_short_last_batch_stops_nothing(monkeypatch):
    monkeypatch.setattr(results, "_EPISODES_AT_ONCE", 4)
    monkeypatch.setattr(demonstrations, "_EPISODES_PER_BATCH", 4)
    rollouts, actor = rollouts_for(CAMERA, TOOLS, max_error_share=0.25), always("Seen.")
    red, broken, _ = make_env(**CAMERA).tasks()
    tasks, said = [red] * 4 + [broken], []
    assert results.evaluate(rollouts, actor, tasks, 1, 0).summary()["errors"] == 1
    callback = Callback()
    monkeypatch.setattr(callback, "on_message", said.append)
    settings = CollectSettings(attempts=1)
    demos = demonstrations.collect_demonstrations(rollouts, actor, tasks, settings, 0, callback)
    assert demos.rejected == {"error": 1}
    assert re.search(r"a picture is corrupt.*\(task broken\)", said[0])
    with pytest.raises(TrimtabError, match=r"2 of 4 episodes.*\(task broken\)"):
        results.evaluate(rollouts, actor, [*tasks, broken], 1, 0)


def test_teachers_and_judges_get_pictures_inline_and_only_from_the_user(photos):
    with serving(lambda _: completion("Score: 5")) as server:
        chat = ChatClient(Client("teacher", Endpoint(url=server.url)), "any")
        rollouts_for(LAKE, max_turns=1).rollout_one(EndpointActor(chat, TagFormat(), {}), TASK, 0)
        chat.ask(photos.turns[1].messages, bool)
        judge = Judge("looks", JudgeSettings(model="any", prompt="Judge."), False, chat)
        assert judge([(TASK, photos)])[0].turns[-1].rewards["looks"] == 0.5
    sent = [
        [
            (message["role"], Image.from_base64(part["image_url"]["url"]))
            for message in request.body["messages"]
            for part in message["content"]
            if isinstance(part, dict) and part["type"] != "text"
        ]
        for request in server.requests
    ]
    shown = [("user", RED), ("user", RED), ("user", BLUE)]
    assert sent == [[("user", walk().turns[0].images[0])], shown, shown]


def test_demonstrations_hold_each_picture_once_in_rows_of_any_order(photos, tmp_path):
    episodes, path = [walk("all"), walk(), photos], tmp_path / "demos.parquet"
    write_episodes(path, episodes)
    table = pq.read_table(path)
    assert sum(map(len, table["pngs"].to_pylist())) == 5
    pq.write_table(table.take(list(range(len(table)))[::-1]), path)
    assert (read := read_episodes(path)) == episodes
    assert vars(read[2].turns[0].images[0]) == vars(RED)
    pq.write_table(table.slice(3), path)
    with pytest.raises(DataError, match=r"the picture \w+ is missing"):
        read_episodes(path)


def test_a_file_without_the_pictures_columns_opens(tmp_path):
    episode = rollouts_for({"name": "frozenlake"}).rollout_one(always(tagged("right")), TASK, 0)
    write_episodes(path := tmp_path / "demos.parquet", [episode])
    pq.write_table(pq.read_table(path).drop_columns(["pngs", "image_hashes"]), path)
    assert read_episodes(path) == [episode]


def test_validation_tells_pictures_apart_and_finds_a_damaged_one(tmp_path):
    def showing(image):
        turn = replace(base.turns[0], messages=({"role": "user", "content": [image_part(image)]},))
        return replace(base, turns=(turn,))

    base, damaged = walk(), replace(image := noise(8), png=image.png[:80])
    write_episodes(path := tmp_path / "demos.parquet", map(showing, [RED, BLUE, RED, damaged]))
    suite = DemoSuite(DemoThresholds(), CollectSettings(), LIMITS, TagFormat(), set())
    findings = suite.check(path, tmp_path / "report")
    assert findings["duplicates"].observed == findings["readable"].observed == "1 of 4 unexpected"
    assert "missing or corrupt" in findings["readable"].examples[0]


def test_stored_episodes_hold_each_picture_once(photos, tmp_path, monkeypatch, capsys):
    groups, path = [Group(TASK, (walk(), walk(), photos))], tmp_path / "reports/episodes.jsonl"
    write_stored(path, stored := list(to_stored(groups, True, "rl")))
    assert [len(json.loads(line).get("pngs", ())) for line in path.open()] == [4, 0, 2]
    assert read_stored(path) == stored

    monkeypatch.chdir(tmp_path)
    episodes_command.main(None, None, False, None, None, None, None, True, False, tmp_path / "out")
    assert f"[photo returned] Taken.{RED}" in capsys.readouterr().out
    assert Image.of(tmp_path / f"out/{BLUE.hash}.png") == BLUE

    write_stored(path, to_stored(groups, False, "rl"))
    assert not [word for word in ("pngs", "image", "picture") if word in path.read_text()]
    assert "data:image" not in page_of(groups, groups, with_text=False)


def test_the_report_holds_each_picture_once_and_shrinks_them_up_to_a_limit(monkeypatch):
    groups = [Group(TASK, (walk(), walk()))]
    page = page_of(groups, groups)
    assert {page.count(turn.images[0].to_data_url()) for turn in turns_of(groups[0].episodes)} == {
        1
    }
    monkeypatch.setattr(thumbnails, "MAX_TOTAL_BYTES", 1000)
    made = thumbnails.Thumbnails()
    assert Image.from_base64(made.get(large := noise(700))).width == 640
    assert (bool(made.get(large)), made.get(RED)) == (True, None)


def test_play_saves_and_draws_what_the_model_would_see(tmp_path, monkeypatch, capsys):
    (tmp_path / "params.yaml").write_text(json.dumps({"model": {"name": "scratch"}, "env": LAKE}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("builtins.input", lambda _: "quit")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    play_command.main(None, None, 0)
    shown = capsys.readouterr().out
    assert str(Image.of(tmp_path / ".trimtab/play/1.png")) in shown
    assert shown.count("▀") == 16 * 8
