"""Records what each stage's outputs were made from, and explains why a stage reruns.

Records use DVC's hashes, so that they can be compared with `dvc.lock`. Where the two disagree, as
after a `git checkout` or in a workspace of the first release, the record is rebuilt from the lock.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from trimtab.errors import TrimtabError, redact_passwords
from trimtab.settings import check_settings, parse_yaml
from trimtab.stages.context import Attempt, Context, inputs_of, outputs_of, producer_of, stage_names
from trimtab.tracking.provenance import dvc_hash, hashes_by_path, locked_stages
from trimtab.utils.files import FORMAT_VERSION, read_json, read_text, write_json
from trimtab.utils.hashing import digest

INTERRUPTED = "its last run was interrupted or failed"
_MAX_REASONS = 8
_MAX_VALUE_LENGTH = 60
_SECRET_WORDS = "key|token|secret|passw|pwd|credential|auth|cookie|header|dsn"
_SECRET_KEY = re.compile(_SECRET_WORDS, re.I)
_SECRET = re.compile(rf'({_SECRET_WORDS})\w*(=|": )|--\S*({_SECRET_WORDS})|bearer |\bsk-', re.I)
_UNSET = object()


class StageRecord(BaseModel):
    """What a stage's outputs were made from."""

    fingerprint: str
    """A hash of the stage's fingerprint. It is empty if that is no longer known."""
    settings: dict[str, Any]
    files: dict[str, str]
    """A hash of each of the user's code and data files, as far as they are known."""
    inputs: dict[str, str | None]
    outputs: dict[str, str | None] = {}
    """DVC's hash of each path, as in `inputs`. A missing path has None."""

    @classmethod
    def of(cls, context: Context) -> Self:
        """Describes the run that the context would start now. It has no outputs yet."""
        return cls(
            fingerprint=digest(context.fingerprint),
            settings=context.tracked_settings,
            files=context.file_hashes,
            inputs=_hash_paths(context, inputs_of(context.stage)),
        )

    def with_outputs(self, context: Context) -> Self:
        """Returns this record with the hashes of the outputs that are on disk now."""
        return self.model_copy(update={"outputs": _hash_paths(context, outputs_of(context.stage))})

    def is_same_work(self, other: Self) -> bool:
        return (self.fingerprint, self.inputs) == (other.fingerprint, other.inputs)

    def write(self, context: Context) -> None:
        write_json(_record_path(context), self.model_dump())


def last_record(context: Context, lock: Mapping[str, Any] | None = None) -> StageRecord | None:
    """Returns the record of the stage's last finished run, or None if it has never finished.

    Args:
        context: The stage.
        lock: The stages of `dvc.lock`, if the caller has read them already.
    """
    stored = None
    with suppress(TrimtabError, ValidationError):  # A missing or damaged record is rebuilt.
        stored = StageRecord.model_validate(read_json(_record_path(context)))
    entry = (locked_stages(context.workspace.root) if lock is None else lock).get(context.stage)
    if entry is None:
        return stored
    if stored and _agrees_with_lock(context, stored, entry):
        return stored
    if stored and not context.in_pipeline and stored == stored.with_outputs(context):
        return stored  # `trimtab.train` has run the stage since DVC did.
    return _rebuild_from_lock(context, entry)


def explain_rerun(
    context: Context, last: StageRecord | None, now: StageRecord, was_interrupted: bool
) -> str | None:
    """Says why the stage runs again. Returns None for its first run."""
    reasons = _record_changes(last, now) if last else []
    if was_interrupted:
        reasons.append(INTERRUPTED)
    if last and not reasons:
        reasons = _dvc_reasons(context) if context.in_pipeline else _output_changes(context, last)
    return _sentence(f"Rerunning {context.stage}", reasons) if reasons else None


def pending_changes(context: Context, lock: Mapping[str, Any]) -> list[str]:
    """Names the settings and user's files that have changed since the stage last finished."""
    if (last := last_record(context, lock)) is None:
        return []
    now = StageRecord(
        fingerprint=digest(context.fingerprint),
        settings=context.tracked_settings,
        files=context.file_hashes,
        inputs=last.inputs,
    )
    return [] if last.is_same_work(now) else _record_changes(last, now)


def explain_unused_checkpoints(context: Context) -> Iterator[str]:
    """Says, for each unfinished run of the stage with another key, why it is not resumed."""
    for attempt in Attempt.all(context.workspace, context.stage):
        if attempt.finished or not attempt.has_progress:
            continue
        if attempt.made_from:
            reasons = _changes(attempt.made_from, context.made_from)
        else:
            reasons = _changes_since_mlflow_run(context, attempt)
        suspects = [*context.file_hashes, *context.inputs]
        folder = attempt.folder.relative_to(context.workspace.root)
        yield _sentence(
            f"Not resuming from the unfinished checkpoint {folder}",
            reasons or [_unrecorded_change(suspects, "a setting")],
        )


def changed_data(context: Context) -> set[Path]:
    """Returns the files of tasks, logs or environment data that have changed since the last run.

    It is empty if that run is unfinished, or if its settings or code have changed too.
    """
    settings, lock = context.settings, locked_stages(context.workspace.root)
    paths = [
        path
        for part in settings.parts.values()
        for path in (*part.env.task_files().values(), *part.env.files(), part.collect.logs)
    ]
    made: dict[str, str | None] = {}
    changed: set[Path] = set()
    for stage in stage_names():
        now = replace(context, stage=stage)
        last = last_record(now, lock)
        if not last or last.settings != now.tracked_settings or _changed_keys(made, last.inputs):
            return set()
        made |= last.outputs
        paths += now.logged_images if stage == "collect" else []
        changed.update(map(Path, _changed_keys(last.files, now.file_hashes)))
    # DVC deletes a stage's outputs when it starts, so an interrupted stage lacks some.
    is_complete = all((context.workspace.root / path).exists() for path in made if made[path])
    return changed if is_complete and changed <= set(paths) else set()


def _record_path(context: Context) -> Path:
    return context.workspace.stage_records / f"{context.stage}.json"


def _hash_paths(context: Context, paths: list[str]) -> dict[str, str | None]:
    return {path: dvc_hash(context.workspace.root / path) for path in paths}


# Reading dvc.lock


def _locked(entry: Mapping[str, Any], kind: str, paths: list[str]) -> dict[str, str | None]:
    hashes = hashes_by_path(entry.get(kind, ()))
    return {path: hashes.get(path) for path in paths}


def _locked_fingerprint(context: Context, entry: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the fingerprint that DVC ran the stage with, if that can still be found."""
    path = context.workspace.fingerprint(context.stage)
    locked = hashes_by_path(entry.get("deps", ())).get(
        str(path.relative_to(context.workspace.root))
    )
    if locked and locked == dvc_hash(path):
        return read_json(path)
    text = json.dumps({"format_version": FORMAT_VERSION, **context.fingerprint}, indent=2) + "\n"
    current = hashlib.md5(text.encode(), usedforsecurity=False)
    return context.fingerprint if locked == current.hexdigest() else None


def _agrees_with_lock(context: Context, record: StageRecord, entry: Mapping[str, Any]) -> bool:
    fingerprint = _locked_fingerprint(context, entry)
    return (
        record.inputs == _locked(entry, "deps", inputs_of(context.stage))
        and record.outputs == _locked(entry, "outs", outputs_of(context.stage))
        and (fingerprint is None or digest(fingerprint) == record.fingerprint)
    )


def _rebuild_from_lock(context: Context, entry: Mapping[str, Any]) -> StageRecord:
    fingerprint = _locked_fingerprint(context, entry)
    settings, files = context.tracked_settings, context.file_hashes
    if fingerprint != context.fingerprint:
        params, files, same_plugins = _locked_params(entry), {}, False
        try:
            merged = context.settings.model_dump(mode="json", exclude_unset=True) | params
            then = replace(context, settings=check_settings(merged, "dvc.lock"))
            settings, same_plugins = then.tracked_settings, then.plugins == context.plugins
            if fingerprint:
                files = dict(zip(map(str, then.data_files), fingerprint["files"], strict=False))
        except TrimtabError:  # For example, the environment's file has been renamed.
            settings = _overlay(settings, params)
        if fingerprint and fingerprint["code"] == context.fingerprint["code"]:
            files |= context.code_hashes
        elif fingerprint and same_plugins and len(context.code_hashes) == 1:
            files |= dict.fromkeys(context.code_hashes, "different")  # No other file can be why.
        if fingerprint and "tracking" in settings:
            settings = settings | {"tracking": {"episode_text": "episode_text" not in fingerprint}}
    return StageRecord(
        fingerprint=digest(fingerprint) if fingerprint else "",
        settings=settings,
        files=files,
        inputs=_locked(entry, "deps", inputs_of(context.stage)),
        outputs=_locked(entry, "outs", outputs_of(context.stage)),
    )


def _locked_params(entry: Mapping[str, Any]) -> dict[str, Any]:
    return dict(entry.get("params", {}).get("params.yaml", {}))


def _overlay(base: Any, top: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(top, dict)):
        return top
    return base | {key: _overlay(base.get(key), value) for key, value in top.items()}


# Naming the cause


def _record_changes(last: StageRecord, now: StageRecord) -> list[str]:
    reasons = _changes(last.model_dump(), now.model_dump())
    if last.fingerprint != now.fingerprint and not _own_changes(last, now):
        reasons.append(_unrecorded_change([path for path in now.files if path not in last.files]))
    return reasons


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Compares the `settings`, `files` and `inputs` of two runs."""
    return [
        *_setting_changes(before["settings"], after["settings"]),
        *(f"{path} changed" for path in _changed_keys(before["files"], after["files"])),
        *(
            f"{path}, an output of {producer_of(path)}, changed"
            for path in _changed_keys(before["inputs"], after["inputs"])
        ),
    ]


def _own_changes(last: StageRecord, now: StageRecord) -> bool:
    return last.settings != now.settings or bool(_changed_keys(last.files, now.files))


def _changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [key for key, value in after.items() if before.get(key, value) != value]


def _setting_changes(before: Any, after: Any, key: str = "") -> list[str]:
    if before == after:
        return []
    sections: list[Any] = [{} if each in (_UNSET, None) else each for each in (before, after)]
    if not (all(isinstance(each, Mapping) for each in sections) and any(sections)):
        return [f"{key}: {_show(key, before)} -> {_show(key, after)}"]
    old, new = sections
    # These two keys change the defaults of others, so they are the likeliest cause.
    names = sorted({**new, **old}, key=lambda name: name not in ("name", "algorithm"))
    return [
        change
        for name in names
        for change in _setting_changes(
            old.get(name, _UNSET), new.get(name, _UNSET), f"{key}.{name}".lstrip(".")
        )
    ]


def _show(key: str, value: Any) -> str:
    """Formats a setting's value. An environment's or a teacher's own keys may hold a secret."""
    if value is _UNSET:
        return "unset"
    text = json.dumps(value, ensure_ascii=False, default=str)
    is_count = isinstance(value, int) and "tokens" in key
    if value is not None and ((_SECRET_KEY.search(key) and not is_count) or _SECRET.search(text)):
        return "(hidden)"
    text = re.sub(r"(://[^\s?\"]*)\?[^\s\"]*", r"\1", redact_passwords(text))
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."


def _unrecorded_change(paths: list[str], otherwise: str | None = None) -> str:
    suspects = [*paths, *filter(None, [otherwise])] or ["its fingerprint"]
    if len(suspects) == 1:
        return f"{suspects[0]} changed"
    return f"one of these changed, and there is no record of which: {', '.join(suspects)}"


def _output_changes(context: Context, last: StageRecord) -> list[str]:
    found = last.with_outputs(context).outputs
    return [
        f"its output {path} {'was edited' if found[path] else 'is missing'}"
        for path in _changed_keys(last.outputs, found)
    ]


def _dvc_reasons(context: Context) -> list[str]:
    """Explains a rerun under an unchanged key. DVC has deleted the stage's outputs by now."""
    root, stage = context.workspace.root, context.stage
    if "DVC_STAGE" not in os.environ:
        return ["it was started by hand, and nothing that it depends on has changed"]
    if (entry := locked_stages(root).get(stage)) is None:
        return ["dvc.lock has no entry for it"]
    locked = _locked_params(entry)
    params = parse_yaml(read_text(context.workspace.params), "params.yaml")
    if edits := _setting_changes(locked, {key: params.get(key) for key in locked}):
        return [f"{edit} (DVC reruns a stage after any edit of its sections)" for edit in edits]
    extra = hashes_by_path(entry.get("deps", ()))
    if changed := _changed_keys(extra, _hash_paths(context, [*extra])):
        return [f"{path} changed" for path in changed]
    defined = parse_yaml(read_text(root / "dvc.yaml"), "dvc.yaml")["stages"].get(stage, {})
    if defined.get("cmd") != entry.get("cmd"):
        return ["its command in dvc.yaml changed"]
    outputs, cache = hashes_by_path(entry.get("outs", ())), root / ".dvc/cache/files/md5"
    if not cache.exists():  # The cache is empty, or lies elsewhere.
        return ["it was forced, or an output was missing or edited and not in DVC's cache"]
    return [
        f"its output {path} is missing from DVC's cache"
        for path, md5 in outputs.items()
        if not _is_cached(cache, md5)
    ] or ["it was forced, and nothing that it depends on has changed"]


def _is_cached(cache: Path, md5: str) -> bool:
    path = cache / md5[:2] / md5[2:]
    if not (path.exists() and md5.endswith(".dir")):
        return path.exists()
    return all(_is_cached(cache, file["md5"]) for file in json.loads(path.read_bytes()))


def _changes_since_mlflow_run(context: Context, attempt: Attempt) -> list[str]:
    """The first release kept the settings of an unfinished run only in MLflow."""
    if not context.in_pipeline:
        return []
    from trimtab.tracking.runs import settings_of_attempt
    from trimtab.tracking.store import open_store

    with suppress(TrimtabError, OSError):
        with open_store(context.workspace.state) as store:
            logged = settings_of_attempt(store, context.settings.registry.name, attempt.id)
        if logged:
            then = replace(context, settings=check_settings(logged, "MLflow"))
            return _setting_changes(then.tracked_settings, context.tracked_settings)
    return []


def _sentence(start: str, reasons: list[str]) -> str:
    if len(reasons) > _MAX_REASONS:
        reasons = [*reasons[:_MAX_REASONS], f"and {len(reasons) - _MAX_REASONS} more changes"]
    if len(reasons) == 1:
        return f"{start}: {reasons[0]}."
    return "\n".join([f"{start}:", *(f"- {reason}" for reason in reasons)])
