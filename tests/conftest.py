import os

from hypothesis import settings

import trimtab  # noqa: F401  Turns telemetry off before any other library is imported.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Tests never reach the developer's own services.
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL"):
    os.environ.pop(name, None)
