"""Registers a workspace's RL model, with the settings, data hashes and code versions behind it."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types import ParamSchema, ParamSpec

from trimtab.models.card import ModelCard
from trimtab.registry.versions import register, registered_version
from trimtab.settings import Settings
from trimtab.stages.context import Context
from trimtab.tracking.provenance import git, locked_hashes
from trimtab.tracking.runs import attach_evaluation, find_producing_run, flush_pending_runs
from trimtab.tracking.store import open_store
from trimtab.utils.files import read_json
from trimtab.utils.hashing import digest_path
from trimtab.workspace import Workspace

LINEAGE = "lineage"

WARM_START_TAG = "warm_start"
_DEFINITION = ("params.yaml", "dvc.yaml", "dvc.lock")


def publish(workspace: Workspace, settings: Settings) -> str:
    """Registers `models/rl` unless it is registered already, and returns its version number."""
    name, folder = settings.registry.name, workspace.model("rl")
    with open_store(workspace.state) as store, TemporaryDirectory() as extras:
        flush_pending_runs(store)
        card = ModelCard.read(folder)
        run_id = find_producing_run(store, name, card.stage, card.key)
        if "test.rl.success" not in store.client.get_run(run_id).data.metrics:
            attach_evaluation(store, run_id, workspace.reports)
        if version := registered_version(store, name, folder):
            return version
        _copy_definition(workspace.root, Path(extras, LINEAGE))
        _write_pyfunc_flavor(Path(extras), bool(card.parts))
        return register(store, name, folder, _tags(workspace, settings), Path(extras))


def _tags(workspace: Workspace, settings: Settings) -> dict[str, str]:
    evaluation = read_json(workspace.reports / "evaluation.json")
    tested = {key: evaluation["rl"][key] for key in ("success", "low", "high", "tasks")}
    return {
        **{f"test.{key}": str(value) for key, value in tested.items()},
        **{f"env.{key}": str(value) for key, value in evaluation["env"].items()},
        **{f"dvc.{path}": md5 for path, md5 in locked_hashes(workspace.root).items()},
        **Context("rl", workspace, settings).version_tags(),
        "base_model": settings.model.name,
        WARM_START_TAG: settings.model.warm_start or f"sft {digest_path(workspace.model('sft'))}",
        "algorithm": settings.rl.algorithm,
    }


def _copy_definition(root: Path, target: Path) -> None:
    """Copies the pipeline's files, and the `.dvc` files that pin data outside the stages."""
    listed = git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.dvc")
    for name in (*_DEFINITION, *(listed or "").split("\0")):
        if (root / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / name, target / name)


def _write_pyfunc_flavor(folder: Path, is_mixture: bool) -> None:
    specs = [ParamSpec("temperature", "double", 0.0), ParamSpec("seed", "long", 0)]
    params = ParamSchema([*specs, ParamSpec("part", "string", "")] if is_mixture else specs)
    model = Model(signature=ModelSignature(params=params))
    pyfunc.add_to_model(model, loader_module="trimtab.pyfunc")
    model.save(str(folder / "MLmodel"))
