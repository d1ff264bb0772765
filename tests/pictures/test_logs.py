"""Logs that hold pictures."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from picture_helpers import BLUE, RED, b64, claiming
from trimtab import images
from trimtab.datasets.importers import Rejection, import_logs
from trimtab.images import pieces_of
from trimtab.settings import Settings
from trimtab.stages.context import Context
from trimtab.workspace import Workspace

TEXT = {"type": "text", "text": "What?"}


def chat(content, **fields):
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": "That."}]
    return {"messages": messages, **fields}


def openai(image):
    return {"type": "image_url", "image_url": {"url": image.to_data_url(), "detail": "low"}}


ANTHROPIC = {"type": "image", "source": {"type": "base64", "data": b64(RED.png)}}


@pytest.fixture
def load(tmp_path):
    (tmp_path / "red.png").write_bytes(RED.png)

    def load(*records):
        (path := tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, records)))
        return [
            each if isinstance(each, Rejection) else each[1] for each in import_logs(path, None)
        ]

    return load


@pytest.mark.parametrize(
    "record",
    [
        chat([openai(RED), TEXT]),
        chat([ANTHROPIC, TEXT]),
        chat([{"type": "input_image", "image_url": RED.to_data_url()}, TEXT]),
        chat([{"type": "image", "base64": b64(RED.png), "mime_type": "image/png"}, TEXT]),
        chat([{"type": "image", "text": None}, TEXT], images=["red.png"]),
        chat("<image>What?", images=[b64(RED.png)]),
        chat("<image>What?", Images='["red.png"]'),
        chat("<image>What?", image="red.png"),
        chat("What?", images=[{"path": "red.png", "bytes": None}]),
        {"instruction": "<image>What?", "output": "That.", "images": ["red.png"]},
        {"messages": [{"role": "user", "content": "What?", "images": [b64(RED.png)]}, ["ai", "A"]]},
    ],
)
def test_every_layout_gives_the_same_turn(load, record):
    ((turn,),) = [episode.turns for episode in load(record)]
    assert pieces_of(turn.messages[0]["content"]) == [RED, "What?"]
    assert (turn.observation, turn.images) == ("What?", (RED,))


def test_a_tools_result_keeps_its_picture(load):
    call = {"type": "tool_use", "id": "a", "name": "photo", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [ANTHROPIC], "is_error": True}
    messages = [["user", "Go."], ["ai", [call]], ["user", [result]], ["ai", "Red."]]
    (episode,) = load({"messages": messages})
    message = episode.turns[1].messages[-1]
    assert (message["role"], pieces_of(message["content"])) == ("tool", ["Error: ", RED])


def test_parquet_holds_pictures_as_bytes(tmp_path):
    listed = [{"bytes": each.png, "path": "gone.png"} for each in (RED, BLUE)]
    table = pa.Table.from_pylist([chat("<image> or <image>?", images=listed)])
    pq.write_table(table, path := tmp_path / "logs.parquet")
    ((_, episode),) = import_logs(path, None)
    assert pieces_of(episode.turns[0].messages[0]["content"]) == [RED, " or ", BLUE, "?"]


def test_logs_that_differ_only_in_pixels_are_other_tasks(load):
    red, blue, again = load(chat([openai(RED)]), chat([openai(BLUE)]), chat([ANTHROPIC]))
    assert red.task_id != blue.task_id
    assert again.reason == "duplicate"


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat("<image><image>", images=["red.png"]), "1 pictures for 2 places"),
        (chat([{"type": "image"}]), "0 pictures for 1 places"),
        (chat("?", images=["absent.png"]), "absent.png' is not a file"),
        (chat("?", images=[b64(claiming(5000))]), "5000x5000"),
        (chat("?", images=[7]), "should be a PIL image"),
        (chat("?", images=["s3://bucket/red.png"]), "never fetches"),
        (chat([{"type": "image_url", "image_url": {"url": "red.png"}}]), "not valid base64"),
        (chat([{"type": "input_image", "file_id": "file-1"}]), "no inline data"),
        (chat([openai(RED)], images=[b64(BLUE.png)]), "pixels together"),
        ([["system", [openai(RED)]], ["user", "?"], ["ai", "A"]], "other than text"),
    ],
)
def test_a_bad_picture_costs_its_record_alone(load, record, cause, monkeypatch):
    monkeypatch.setattr(images, "MAX_TOTAL_PIXELS", 50)
    rejected, kept = load(record, chat("Is <image> a tag?"))
    assert (rejected.reason, cause in rejected.details) == ("bad_content", True)
    assert kept.turns[0].observation == "Is <image> a tag?"


def test_editing_a_listed_picture_changes_the_fingerprint(load, tmp_path):
    load(chat("<image>", image="red.png"), "not a record")
    collect = {"source": "logs", "logs": tmp_path / "logs.jsonl"}
    settings = Settings(model={"name": "scratch"}, env={"name": "frozenlake"}, collect=collect)
    before = Context("collect", Workspace(tmp_path), settings).fingerprint
    (tmp_path / "red.png").write_bytes(BLUE.png)
    assert Context("collect", Workspace(tmp_path), settings).fingerprint != before
