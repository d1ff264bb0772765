"""Tests reading task files in the formats and encodings that people save them in."""

import gzip
import json
import re
from unittest.mock import Mock

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import make_env
from trimtab.datasets import records
from trimtab.datasets.settings import TaskSettings
from trimtab.datasets.tasks import load_tasks, split_tasks
from trimtab.errors import DataError

ROWS = [{"question": "Half of 36, é?", "answer": "18"}, {"question": 'A\n"B"; C', "answer": "0.5"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = '  \nquestion,answer\n"Half of 36, é?",18\n"A\n""B""; C",0.5\n'
NUMERIC = pd.DataFrame(ROWS).astype({"answer": float})
NOTED = pd.DataFrame(ROWS).assign(note="x")
SEMICOLONS = 'sep=;\nQuestion ;ANSWER;\nHalf of 36, é?;18;\n\n"A\n""B""; C";0.5;\n'
SAVED = {
    "bom-crlf-blank.jsonl": ("\n" + LINES.replace("\n", "\n\n"))
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "wide.jsonl": LINES.encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "lines.json": LINES.rstrip().encode(),
    "list.jsonl": json.dumps(ROWS, indent=2).encode(),
    "spread.json": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "numbers.jsonl": NUMERIC.to_json(orient="records", lines=True).encode(),
    "numbers.parquet": NUMERIC.rename(columns=str.upper).to_parquet(),
    "excel.csv": TABLE.replace("\n", "\r\n").encode("utf-8-sig") + b",\r\n",
    "semicolons.csv": SEMICOLONS.encode(),
    "titled.csv": b"Quiz export,\n,\n" + TABLE.encode(),
    "titled-semicolons.csv": b"Quiz, March\n" + SEMICOLONS.removeprefix("sep=;").encode(),
    "details.csv": b"Exported:,2031-02-03\n# Source: a shop\n" + TABLE.encode(),
    "two-headers.csv": b"Details,,Values\n" + NOTED.to_csv(index=False).encode(),
    "joined.csv": TABLE.replace("18\n", "18\nquestion,answer\n").encode(),
    "spaced.csv": 'question, answer\n"Half of 36, é?", 18\n"A\n""B""; C", "0.5"\n'.encode(),
    "pipes.csv": pd.DataFrame(ROWS).to_csv(sep="|", index=False).encode(),
    "binary.parquet": pd.DataFrame(ROWS).map(str.encode).to_parquet(),
    "tabs.tsv": pd.DataFrame(ROWS).to_csv(sep="\t").encode(),
}


def problems(path, content):
    path.write_bytes(content)
    return load_tasks(make_env(name="math", tasks=str(path)))


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_tasks(tmp_path, name):
    assert problems(tmp_path / name, SAVED[name]) == problems(tmp_path / "a.jsonl", LINES.encode())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "holds no task"),
        ("a.jsonl", LINES.encode() + b'\n{"question": "x"', "line 4: not_json"),
        ("a.jsonl", LINES.encode("latin-1"), "line 1: not_utf8"),
        ("a.jsonl", b'{"text": "x", "answer": 1}', "one of problem.*has: text"),
        ("a.jsonl", b'{"question": "x", "answer": NaN}', "no task that is complete"),
        ("a.jsonl", b'{"question": "x", "result": 1}', "one of answer.*has: question, result"),
        ("a.csv", b"question;answer\nx;1,000\ny;12,5\n", "line 3: decimal_comma"),
        ("a.jsonl", b'{"question": "x", "answer": 1, "split": "tset"}', "its split is 'tset'"),
        ("a.json", json.dumps(ROWS).encode()[:-9], "cut off"),
        ("a.json", b"[\n1]", "line 2: a task should be an object"),
        ("a.csv", b"question,answer\nx,1,000\n", "line 2: extra_cells"),
        ("a.csv", b'question,answer\n"x,1\ny,2\n', "quotes paired"),
        ("a.csv", b"question,answer,Answer\n", "same name"),
        ("a.gz", SAVED["packed.jsonl.gz"][:-12], "Cannot read"),
        ("a.parquet", SAVED["numbers.parquet"][:-12], "as Parquet"),
        ("a.xlsx", b"PK\3\4\0\0", "is not JSON, JSONL, CSV or Parquet"),
        ("a.csv", b"question,answer\nWell, hi,there\nOh, no,way\n", "line 2: extra_cells"),
        ("a.csv", b"question,answer,\nx,1,\ny,2,checked\nz,3,\n", "line 3: .*no name for column 3"),
        ("a.csv", b"Export,,\n1,2,3\n4,5,6\n", "delete any title above the header"),
        ("a.csv", b"```csv\n" + TABLE.encode() + b"```", "Markdown code fence"),
        ("a.json", json.dumps({"data": ROWS}).encode(), "one object that wraps its tasks"),
        ("a.json", pd.DataFrame(ROWS).to_json().encode(), "one object that wraps its tasks"),
        ("a.parquet", pd.DataFrame([{"answer": b"\xff"}]).to_parquet(), "in the column answer"),
    ],
    ids=range(23),
)
def test_an_unreadable_file_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        problems(tmp_path / name, content)


def test_a_problem_with_a_blank_answer_is_left_out_with_a_message(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nKnown,1\nUnknown,\n")
    callback = Mock()
    assert len(load_tasks(make_env(name="math", tasks=str(tmp_path / "a.csv")), callback)) == 1
    assert callback.on_message.call_args.args[0].endswith("a.csv: line 3.")


def loaded(path, content):
    """Returns the tasks of an environment that takes any fields, and what the user is told."""
    path.write_bytes(content)
    callback = Mock()
    tasks = load_tasks(make_env(name="bandit", tasks=str(path)), callback)
    return tasks, " ".join(each.args[0] for each in callback.on_message.call_args_list)


@pytest.mark.parametrize(
    ("table", "data", "message"),
    [
        ("Quiz,,\nid,q,a\n1,x,2\n", {"id": "1", "q": "x", "a": "2"}, "is id, q, a.*line 1.$"),
        (",Quiz\nq,a\nx,2\ny,3\n", {"q": "x", "a": "2"}, "is q, a.*line 1.$"),
        ("Quiz\n\nq\nx\n", {"Quiz": "q"}, "^$"),  # With one column, a title cannot be told.
        ("q\nSELECT 1;\nSELECT 2; SELECT 3;\n", {"q": "SELECT 1;"}, "^$"),
        (",q\n0,x\n1,y\n", {"q": "x"}, "^$"),
        (",q,a\nfirst,x,y\nsecond,y,z\n", {"q": "x", "a": "y"}, "^$"),
        ("q;tags\nx;a,b,c\ny;d,e,f\n", {"q": "x", "tags": "a,b,c"}, "^$"),
        ("q,a\n,kg\nx,1\ny,2\n", {"q": "", "a": "kg"}, "line 2, is the only record without q"),
        ("q,a\nx,1\ny,2\nTotal,3\n", {"q": "x", "a": "1"}, "line 4, .* starts with 'Total'"),
        ("q,a\nx\ny,\n", {"q": "x", "a": ""}, "^1 of the rows .* fewer cells .*: line 2.$"),
        ("q,a,\nx,1\n", {"q": "x", "a": "1"}, "^$"),
        ("2+2,4\n3+3,6\n", {"2+2": "3+3", "4": "6"}, "is named 4. If the file has no header"),
        ("ID,Type\n1,x\n", {"id": "1", "Type": "x", "type": "x"}, "^$"),
    ],
)
def test_a_tables_header_is_found_and_odd_rows_are_named(tmp_path, table, data, message):
    tasks, said = loaded(tmp_path / "a.csv", table.encode())
    assert tasks[0].data == data
    assert re.search(message, said)


def test_parquet_adds_no_keys_to_a_task(tmp_path):
    rows = [{"expected": {"parcel": "7"}}, {"expected": {"room": "hall"}}, {"expected": None}]
    tasks, said = loaded(tmp_path / "a.parquet", pd.DataFrame(rows, index=[7, 3, 4]).to_parquet())
    assert tasks == loaded(tmp_path / "a.json", json.dumps(rows).encode())[0]
    assert "the nulls inside expected" in said


texts = st.text('ab"\\[]{},\n ')
values = st.recursive(
    texts | st.integers(), lambda v: st.lists(v) | st.dictionaries(texts, v), max_leaves=6
)


@given(st.lists(values, min_size=1), st.sampled_from([None, 1]), st.integers(1, 9))
def test_a_json_list_is_split_into_its_items_at_any_chunk_size(
    tmp_path_factory, items, indent, chunk
):
    path = tmp_path_factory.getbasetemp() / "list.json"
    path.write_text(json.dumps(items, indent=indent))
    with pytest.MonkeyPatch.context() as patch, path.open() as text:
        patch.setattr(records, "_CHUNK", chunk)
        assert [each.read() for each in records._json_values(text, path, 1)] == items


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def test_any_fields_are_kept_and_the_files_order_changes_no_split(tmp_path):
    rows = [{"cls": number, "Nested": {"a": [1]}} for number in range(60)]
    id_lists = [
        {
            split_name: [task.id for task in own]
            for split_name, own in split_tasks(
                env, TaskSettings(split_by="id", train=9, test=2)
            ).items()
        }
        for order in (rows, rows[::-1])
        for env in [make_env(name="sokoban", tasks=write(tmp_path / "a.jsonl", order))]
    ]
    assert id_lists[0] == id_lists[1]
    assert load_tasks(make_env(name="bandit", tasks=str(tmp_path / "a.jsonl")))[0].data == rows[-1]


def test_official_files_keep_their_split_and_a_missing_one_is_taken_from_training(tmp_path):
    rows = [{"id": number} for number in range(100)]
    files = {"train": write(tmp_path / "a", rows), "test": write(tmp_path / "b", rows[:5])}
    lists = split_tasks(make_env(name="bandit", tasks=files), TaskSettings())
    assert {task.id for task in lists["test"]} == set("01234")
    assert len(lists["train"]) + len(lists["validation"]) == 95


def test_two_tasks_cannot_share_an_id(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"ID": 1, "a": 1}, {"id": 1, "a": 2}])
    with pytest.raises(DataError, match="line 2: the id 1 is that of another task"):
        load_tasks(make_env(name="bandit", tasks=path))
