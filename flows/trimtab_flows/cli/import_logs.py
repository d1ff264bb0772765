"""`trimtab import`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from trimtab.chat.formats import TagFormat
from trimtab.datasets.importers import Rejection, import_logs
from trimtab.datasets.storage import is_episode_file, write_episodes
from trimtab.episodes import Episode
from trimtab.errors import DataError
from trimtab.utils.files import append_jsonl, atomic_write

_SHOWN = 10


def main(source: Path, out: Path, replies: str) -> None:
    is_taken = out.exists() and out.stat().st_size
    if is_taken and (not is_episode_file(out) or (source.exists() and out.samefile(source))):
        raise DataError(f"{out} exists, and is no earlier import's output. Choose another --out.")
    report = out.with_name(f"{out.stem}.rejected.jsonl")
    kept, rejected = Counter[str](), Counter[str]()

    def episodes(rejections: Path) -> Iterator[Episode]:
        for item in import_logs(source, TagFormat() if replies == "react" else None):
            if isinstance(item, Rejection):
                append_jsonl(rejections, asdict(item))
                rejected[item.reason] += 1
                if rejected.total() <= _SHOWN:
                    print(f"Rejected {item}")
            else:
                kept.update(episodes=1, turns=sum(turn.train for turn in item[1].turns))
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


def _list(reasons: Counter[str]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in reasons.most_common()) or "none"
