"""The benchmarks' data, from where their makers publish it."""

import shutil
from pathlib import Path

from trimtab.datasets.downloads import download, unpack
from trimtab.errors import SettingsError
from trimtab.files import atomically, remove
from trimtab.hashing import digest
from trimtab.locks import hold_lock
from trimtab.reporting import SILENT, Reporter
from trimtab.section import suggest

_ALFWORLD = "https://github.com/alfworld/alfworld/releases/download"
_GITHUB = "https://raw.githubusercontent.com"
_DRIVE = "https://drive.usercontent.google.com/download?export=download&confirm=t&id="
_WEBSHOP = f"{_GITHUB}/princeton-nlp/WebShop/64fa2a5c15c7"
_GSM8K = f"{_GITHUB}/openai/grade-school-math/3101c7d50724/grade_school_math/data"
_MATH = f"{_GITHUB}/WillDreamer/ARL-Arena/a25a2a229c85/recipe/math_agent/dataset/simplelr_math_35"
_BOTH_SHOPS = {
    "items_human_ins.json": f"{_DRIVE}14Kb5SPBk_jfdLZ_CDBNitW98QLDlKR5O",
    "normalize.py": f"{_WEBSHOP}/web_agent_site/engine/normalize.py",
}
DATASETS = {
    "alfworld": {
        "json_2.1.1_json.zip": f"{_ALFWORLD}/0.2.2/json_2.1.1_json.zip",
        "json_2.1.1_pddl.zip": f"{_ALFWORLD}/0.2.2/json_2.1.1_pddl.zip",
        "json_2.1.2_tw-pddl.zip": f"{_ALFWORLD}/0.4.0/json_2.1.2_tw-pddl.zip",
    },
    "webshop": {
        "items_shuffle_1000.json": f"{_DRIVE}1EgHdxQ_YxqIQlvvq5iKlCrkEKR6-j0Ib",
        "items_ins_v2_1000.json": f"{_DRIVE}1IduG0xl544V_A_jv3tHXC0kyFi7PnyBu",
        **_BOTH_SHOPS,
    },
    "webshop-full": {
        "items_shuffle.json": f"{_DRIVE}1A2whVgOO0euk5O13n2iYDM0bQRkkRduB",
        "items_ins_v2.json": f"{_DRIVE}1s2j6NgHljiZzQNL3veZaAiyW_qDEgBNi",
        **_BOTH_SHOPS,
    },
    "gsm8k": {name: f"{_GSM8K}/{name}" for name in ("train.jsonl", "test.jsonl")},
    "math": {
        name: f"{_MATH}/{name}" for name in ("train_new.parquet", "aime.parquet", "aime25.parquet")
    },
}


def files_of(name: str) -> dict[str, str]:
    if name not in DATASETS:
        raise SettingsError(f"There is no dataset '{name}'. {suggest(name, [*DATASETS])}")
    return DATASETS[name]


def fetch(
    name: str, folder: Path, scratch: Path, mirror: str | None = None, reporter: Reporter = SILENT
) -> None:
    """`folder` appears only when it is whole. What has arrived so far lies under `scratch`."""
    urls = {
        file: f"{mirror.rstrip('/')}/{file}" if mirror else url
        for file, url in files_of(name).items()
    }
    arrived = scratch / f"{name}-{digest(urls)}"
    with hold_lock(scratch / f"{name}.lock", f"The download of {name}"):
        arrived.mkdir(exist_ok=True)
        for file, url in urls.items():
            download(url, arrived / file, reporter)
        with atomically(folder) as draft:
            draft.mkdir()
            for file in urls:
                (unpack if file.endswith(".zip") else shutil.copy)(arrived / file, draft)
        remove(arrived)
