"""`trimtab import`."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.callbacks import Callback
from trimtab.chat.formats import TagFormat
from trimtab.datasets.importers import Rejection, import_logs
from trimtab.datasets.storage import is_episode_file, write_episodes
from trimtab.episodes import Episode
from trimtab.errors import DataError, SettingsError
from trimtab.transcripts import trained_text
from trimtab.utils.files import append_jsonl, atomic_write
from trimtab.utils.settings import choose_part
from trimtab.workspace import Workspace

if TYPE_CHECKING:
    from trimtab.datasets.demonstrations import LogCollector

_SHOWN = 10


def main(source: Path, out: Path, replies: str, show: int = 0, part: str | None = None) -> None:
    _check_flags(show, part)
    is_taken = out.exists() and out.stat().st_size
    if is_taken and (not is_episode_file(out) or (source.exists() and out.samefile(source))):
        raise DataError(f"{out} exists, and is no earlier import's output. Choose another --out.")
    report = out.with_name(f"{out.stem}.rejected.jsonl")
    kept, rejected = Counter[str](), Counter[str]()
    collector = _collector(part) if show else None

    def episodes(rejections: Path) -> Iterator[Episode]:
        for item in import_logs(source, TagFormat() if replies == "react" else None, _Printer()):
            if isinstance(item, Rejection):
                append_jsonl(rejections, asdict(item))
                rejected[item.reason] += 1
                if rejected.total() <= _SHOWN:
                    print(f"Rejected {item}")
            else:
                kept.update(episodes=1, turns=sum(turn.train for turn in item[1].turns))
                if collector and kept["episodes"] <= show:
                    _show(collector, *item)
                yield item[1]
        if not kept:
            raise DataError(
                f"{source} holds no conversation to import. Rejected: {_list(rejected)}."
            )

    with atomic_write(report) as draft:
        draft.touch()
        write_episodes(out, episodes(draft))
    print(f"Wrote {kept['episodes']} episodes with {kept['turns']} turns to train on to {out}.")
    if rejected:
        print(f"Rejected {rejected.total()} records: {_list(rejected)}. Each is in {report}.")
    else:
        report.unlink()


def _check_flags(show: int, part: str | None) -> None:
    if show < 0:
        raise SettingsError("--show should be at least 1.")
    if part and not show:
        raise SettingsError("--part is for --show. The imported file is the same for every part.")


class _Printer(Callback):
    def on_message(self, text: str) -> None:
        print(text)


def _collector(part: str | None) -> "LogCollector":
    """Returns what the `collect` stage would use. Only `--show` needs it, and it loads PyTorch."""
    from trimtab.build import Builder
    from trimtab.datasets.demonstrations import LogCollector
    from trimtab.settings import load_settings

    try:
        workspace = Workspace.current()
    except SettingsError as error:
        raise SettingsError(f"--show needs a workspace's model and settings. {error}") from error
    whole = Builder(load_settings(workspace.params), workspace.state)
    build = whole.parts[choose_part(whole.parts, part, "--part")]
    settings = build.settings
    tokenizer = whole.base_chat_tokenizer().for_prompt(settings.prompt)
    return LogCollector(settings.cloning, settings.rollout, build.prompts, tokenizer)


def _show(collector: "LogCollector", line: int, episode: Episode) -> None:
    from trimtab.datasets.demonstrations import unfit_replies

    prepared = collector.prepare(line, episode)
    if isinstance(prepared, Rejection):
        print(f"With this workspace's settings, collect would reject {prepared}\n")
    else:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(trained_text(collector.chat_tokenizer, prepared, colour, line))
        for unfit in unfit_replies(line, episode, prepared):
            print(f"Not trained on: {unfit}")
        print()


def _list(reasons: Counter[str]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in reasons.most_common()) or "none"
