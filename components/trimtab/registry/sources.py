"""Resolves a model's name to a folder, a registered version or a Hugging Face Hub model."""

from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from trimtab.errors import DataError, SettingsError, TransientError
from trimtab.models.card import CARD_NAME
from trimtab.tracking.settings import REGISTRY_SCHEME

_CONFIG = "config.json"
_NOT_FOUND_STATUSES = (401, 403, 404)


def locate_model(name: str, state: Path, revision: str | None = None) -> Path | str:
    """Returns a local folder, or the name itself if the Hub has that model.

    Args:
        name: A folder, a Hub name, `models:/NAME/VERSION` or `models:/NAME@ALIAS`.
        state: The workspace's `.trimtab` folder, into which registered versions are downloaded.
        revision: A Hub revision.
    """
    if name.startswith(REGISTRY_SCHEME):
        # MLflow takes seconds to import, and most names need none of it.
        from trimtab.registry.versions import download
        from trimtab.tracking.store import open_store

        with open_store(state) as store:
            return download(store, name)
    folder = Path(name).expanduser()
    if folder.exists():
        if not (folder / _CONFIG).is_file():
            raise SettingsError(f"'{name}' is not a model folder: it has no {_CONFIG}.")
        return folder
    _check_hub(name, revision)
    return name


def locate_trained(name: str, state: Path) -> Path:
    """Returns the folder of a model that Trimtab trained, as `locate_model` finds it."""
    folder = locate_model(name, state)
    if not isinstance(folder, Path) or not (folder / CARD_NAME).exists():
        raise DataError(f"{name} has no {CARD_NAME}: Trimtab did not train it.")
    return folder


def _check_hub(name: str, revision: str | None) -> None:
    wanted = f"'{name}'" + (f" at revision '{revision}'" if revision else "")
    try:
        if not isinstance(try_to_load_from_cache(name, _CONFIG, revision=revision), str):
            hf_hub_download(name, _CONFIG, revision=revision)
    except (HFValidationError, HfHubHTTPError, LocalEntryNotFoundError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if (
            isinstance(error, HFValidationError)
            or getattr(response, "status_code", 0) in _NOT_FOUND_STATUSES
        ):
            raise SettingsError(
                f"Unknown model {wanted}: it is not a folder, and the Hugging Face Hub does not "
                "have it or needs a token for it (HF_TOKEN)."
            ) from error
        raise TransientError(
            f"The model {wanted} is not a folder, and the Hugging Face Hub cannot be reached."
        ) from error
