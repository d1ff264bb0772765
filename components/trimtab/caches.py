"""Where what can be rebuilt from the user's data is kept between runs."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("TRIMTAB_CACHE") or home / "trimtab") / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
