"""Stores episodes in Parquet, with one row per turn and the episode's fields on every row.

Messages name their pictures by hash. Each PNG is in the first row that shows it, and in no other.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trimtab.episodes import Episode, StopReason, Tokens, Turn, vocabulary_ids
from trimtab.errors import DataError, ImageError
from trimtab.images import ImageTable, images_of, name_image, take_new
from trimtab.utils.files import FORMAT_VERSION, atomic_write, check_version

_ROW_GROUP_ROWS, _ROW_GROUP_CHARACTERS = 2048, 4_000_000
_NAMED_VALUES = pa.list_(pa.struct({"name": pa.string(), "value": pa.float64()}))
SCHEMA = pa.schema(
    {
        "format_version": pa.int32(),
        "episode": pa.int64(),
        "task_id": pa.string(),
        "success": pa.bool_(),
        "score": pa.float64(),
        "episode_stop_reason": pa.string(),
        "error": pa.string(),
        "reward_parts": _NAMED_VALUES,
        "turn": pa.int32(),
        "messages": pa.string(),
        "tools": pa.string(),
        "observation": pa.string(),
        "state_key": pa.string(),
        "reply": pa.string(),
        "actions": pa.list_(pa.string()),
        "rewards": _NAMED_VALUES,
        "valid": pa.bool_(),
        "invalid_reason": pa.string(),
        "stop_reason": pa.string(),
        "train": pa.bool_(),
        "policy_version": pa.int64(),
        "tokenizer": pa.string(),
        "prompt_ids": pa.list_(pa.int32()),
        "reply_ids": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float64()),
        "image_hashes": pa.list_(pa.string()),
        "pngs": pa.list_(pa.struct({"hash": pa.string(), "png": pa.binary()})),
    }
)
OPTIONAL = ("invalid_reason", "image_hashes", "pngs")
"""The columns that the files of the first release lack."""
NULLABLE = ("error", "policy_version", "tokenizer", "prompt_ids", "reply_ids", "logprobs")


def write_episodes(path: Path, episodes: Iterable[Episode]) -> None:
    """Writes episodes atomically. It streams them, so memory use stays at a few megabytes."""
    stored: set[str] = set()
    rows = (
        row
        for number, episode in enumerate(episodes)
        for row in _episode_to_rows(number, episode, stored)
    )
    options = {"compression": "zstd", "write_statistics": False}
    with atomic_write(path) as draft, pq.ParquetWriter(draft, SCHEMA, **options) as writer:
        while row_group := list(_take_row_group(rows)):
            writer.write_table(pa.Table.from_pylist(row_group, SCHEMA))


def _take_row_group(rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    characters = 0
    for row in islice(rows, _ROW_GROUP_ROWS):
        yield row
        characters += len(row["messages"]) + len(row["tools"]) + len(row["reply"])
        characters += sum(len(each["png"]) for each in row["pngs"])
        if characters > _ROW_GROUP_CHARACTERS:
            return


def is_episode_file(path: Path) -> bool:
    """Returns whether `path` is a Parquet file that `write_episodes` wrote."""
    with suppress(OSError, pa.ArrowException):
        return {"format_version", "episode", "turn"} <= set(pq.read_schema(path).names)
    return False


def read_table(path: Path) -> pa.Table:
    """Reads an episode file as a table. It checks the column types, but not the values."""
    try:
        table = pq.read_table(path)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"Cannot read {path} as Parquet: {error}") from error
    for index, name in enumerate(table.column_names):
        if name in SCHEMA.names:
            column_type = SCHEMA.field(name).type
            try:
                table = table.set_column(index, name, table[name].cast(column_type))
            except pa.ArrowException as error:
                raise DataError(
                    f"{path}: column '{name}' must hold {column_type}: {error}"
                ) from error
    if "format_version" in table.column_names:
        for version in table["format_version"].unique().to_pylist():
            check_version(version, str(path))
    return table


def read_episodes(path: Path) -> list[Episode]:
    """Reads a file that `write_episodes` wrote. The rows may be in any order."""
    table = read_table(path)
    try:
        rows = sorted(table.to_pylist(), key=itemgetter("episode", "turn"))
        images = stored_images(rows)
        return [
            _rows_to_episode(list(turn_rows), images)
            for _, turn_rows in groupby(rows, key=itemgetter("episode"))
        ]
    except ImageError as error:
        raise DataError(f"{path} holds an incomplete episode: {error}.") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} holds an incomplete episode: {error!r}.") from error


def stored_images(rows: Iterable[dict[str, Any]]) -> ImageTable:
    """Returns the pictures of a file's rows."""
    pngs = (each for row in rows for each in row.get("pngs") or ())
    return ImageTable({each["hash"]: each["png"] for each in pngs if each and each["png"]})


def _to_pairs(named: Mapping[str, float]) -> list[dict[str, Any]]:
    return [{"name": name, "value": value} for name, value in named.items()]


def _from_pairs(pairs: list[dict[str, Any]]) -> dict[str, float]:
    return {pair["name"]: pair["value"] for pair in pairs}


def _episode_to_rows(number: int, episode: Episode, stored: set[str]) -> Iterator[dict[str, Any]]:
    """`stored` has the hashes of the pictures in earlier rows, and gets the new ones."""
    for index, turn in enumerate(episode.turns):
        tokens = turn.tokens
        new_images = take_new([*images_of(turn.messages), *turn.images], stored)
        yield {
            "format_version": FORMAT_VERSION,
            "episode": number,
            "task_id": episode.task_id,
            "success": episode.success,
            "score": episode.score,
            "episode_stop_reason": episode.stop_reason.value,
            "error": episode.error,
            "reward_parts": _to_pairs(episode.reward_parts),
            "turn": index,
            "messages": json.dumps(turn.messages, ensure_ascii=False, default=name_image),
            "tools": json.dumps(turn.tools, ensure_ascii=False),
            "observation": turn.observation,
            "state_key": turn.state_key,
            "reply": turn.reply,
            "actions": turn.actions,
            "rewards": _to_pairs(turn.rewards),
            "valid": turn.valid,
            "invalid_reason": turn.invalid_reason,
            "stop_reason": turn.stop_reason.value,
            "train": turn.train,
            "policy_version": turn.policy_version,
            "tokenizer": tokens and tokens.tokenizer,
            "prompt_ids": tokens and vocabulary_ids(tokens.prompt),
            "reply_ids": tokens and tokens.reply,
            "logprobs": tokens and tokens.logprobs,
            "image_hashes": [image.hash for image in turn.images],
            "pngs": [{"hash": image.hash, "png": image.png} for image in new_images],
        }


def _rows_to_episode(rows: list[dict[str, Any]], images: ImageTable) -> Episode:
    first = rows[0]
    return Episode(
        task_id=first["task_id"],
        turns=tuple(_row_to_turn(row, images) for row in rows),
        stop_reason=StopReason(first["episode_stop_reason"]),
        success=first["success"],
        score=first["score"],
        error=first["error"],
        reward_parts=_from_pairs(first["reward_parts"]),
    )


def _row_to_turn(row: dict[str, Any], images: ImageTable) -> Turn:
    ids = (tuple(row[column]) for column in ("prompt_ids", "reply_ids", "logprobs"))
    return Turn(
        messages=tuple(images.restore(json.loads(row["messages"]))),
        observation=row["observation"],
        state_key=row["state_key"],
        reply=row["reply"],
        actions=tuple(row["actions"]),
        rewards=_from_pairs(row["rewards"]),
        valid=row["valid"],
        stop_reason=StopReason(row["stop_reason"]),
        tokens=Tokens(row["tokenizer"], *ids) if row["tokenizer"] else None,
        policy_version=row["policy_version"],
        train=row["train"],
        tools=tuple(json.loads(row["tools"])),
        invalid_reason=row.get("invalid_reason") or "",
        images=tuple(map(images.get, row.get("image_hashes") or ())),
    )
