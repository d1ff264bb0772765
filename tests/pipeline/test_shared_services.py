"""A team's set-up: PostgreSQL, S3, MLflow and Prefect, all real, and a schedule against them."""

from contextlib import ExitStack

import pytest
from mlflow import MlflowClient

import services
from servers import free_port, serving
from trimtab.tracking.provenance import locked_hashes
from trimtab.utils.hashing import digest_path
from workspaces import (
    GIT,
    NAME,
    STAGES,
    call,
    call_here,
    champion_of,
    commit_stages,
    edit,
    make_workspace,
    refusal,
    started,
    wait_for,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def shared(tmp_path):
    """The variables that lead to the servers."""
    with ExitStack() as stack:
        start = stack.enter_context
        database = start(services.postgres(tmp_path, "mlflow", "prefect"))
        store = start(services.s3(tmp_path, "models", "data"))
        tracking = services.mlflow(
            tmp_path, f"postgresql+psycopg2://{database}/mlflow", "s3://models", **store
        )
        flows = services.prefect(tmp_path, f"postgresql+asyncpg://{database}/prefect")
        yield store | {
            "MLFLOW_TRACKING_URI": start(tracking),
            "PREFECT_API_URL": start(flows),
            "PREFECT_RUNNER_POLL_FREQUENCY": "1",
        }


def test_nights_on_shared_services_and_then_a_second_clone(shared, tmp_path):
    folder = make_workspace(tmp_path / "team", promotion={"tasks": 512})
    call(folder, "dvc", "remote", "add", "--default", "store", "s3://data/dvc")
    client, prefect = (
        MlflowClient(shared["MLFLOW_TRACKING_URI"]),
        services.Prefect(shared["PREFECT_API_URL"]),
    )

    def versions():
        found = client.search_model_versions(f"name = '{NAME}'")
        return {int(each.version): each.tags["gate.verdict"] for each in found}

    def night(**rl):
        edit(folder, "rl", **rl)
        run = prefect.trigger()
        assert prefect.outcome(run) == "Completed", log.read_text()
        wait_for(lambda: prefect.tasks(run).get("prune", {}).get("type") == "COMPLETED", pause=0.3)
        return prefect.tasks(run)

    edit(folder, "rl", iterations=5)
    commit_stages(folder, "tasks", "collect", "validate_demos", "sft", "validate_rollouts")
    log = tmp_path / "log.txt"
    with (
        serving(lambda _: {}) as hook,
        started(
            folder,
            "trimtab",
            "schedule",
            "--cron",
            "* * * * * */15",
            **shared,
            TRIMTAB_WEBHOOK_URL=hook.url,
        ) as schedule,
    ):
        wait_for(lambda: prefect.runs("RUNNING"), pause=0.5)
        (first,) = prefect.runs("RUNNING")
        wait_for(
            lambda: "Skipped" in [run["state_name"] for run in prefect.runs("COMPLETED")], pause=0.5
        )
        prefect.unschedule()
        assert prefect.outcome(first["id"]) == "Completed", log.read_text()
        assert (champion_of(client), versions()) == (1, {1: "promoted"})
        kept = {path: digest_path(folder / path) for path in ("params.yaml", "data", "models")}

        assert prefect.outcome(prefect.trigger()) == "UpToDate"
        assert versions() == {1: "promoted"}

        tasks = night(iterations=1)
        assert [name for name in STAGES if tasks[name]["name"] != "UpToDate"] == ["rl", "evaluate"]
        assert tasks["gate"]["name"] == "Refused"
        assert "does not show a gain" in tasks["gate"]["message"]
        assert champion_of(client) == 1
        refused, cached = client.get_model_version(NAME, "2"), cache_of(folder, "models/rl")

        edit(folder, "retention", refused_versions=0)
        assert night(iterations=20)["gate"]["name"] == "Promoted", log.read_text()
        assert (champion_of(client), versions()) == (3, {1: "promoted", 3: "promoted"})
        place = refused.source.partition("/artifacts/")[2]
        assert place.startswith("model/")
        assert all(each.is_dir for each in client.list_artifacts(refused.run_id, place))
        assert not cached.exists()
        assert cache_of(folder, "models/sft").exists()

        schedule.terminate()
        assert schedule.wait(60) == 0
    assert [
        request.body["event"] for request in hook.requests if request.body["event"] != "guard"
    ] == [
        "promotion",
        "refusal",
        "promotion",
    ]
    call_here(folder, "rollback", **shared)
    assert (champion_of(client), versions()) == (1, {1: "promoted", 3: "rolled_back"})

    call(folder, *GIT, "add", "--all")
    call(folder, *GIT, "commit", "--message", "Record the run")
    call(tmp_path, "git", "clone", "team", "colleague")
    clone = tmp_path / "colleague"
    call(clone, "dvc", "pull", **shared)
    assert call(clone, "dvc", "repro").output.count("didn't change, skipping") == len(STAGES)
    call(clone, "trimtab", "restore", "1", "../first", **shared)
    assert {path: digest_path(tmp_path / "first" / path) for path in kept} == kept
    assert kept["models"] != digest_path(clone / "models")


def cache_of(folder, output):
    md5 = locked_hashes(folder)[output]
    (path,) = folder.glob(f".dvc/cache/files/md5/{md5[:2]}/{md5[2:]}")
    return path


def test_a_server_that_is_not_there_is_named(tmp_path):
    folder, nowhere = make_workspace(tmp_path / "alone"), f"http://127.0.0.1:{free_port()}/api"
    assert "Cannot reach Prefect" in refusal(folder, "trimtab", "run", PREFECT_API_URL=nowhere)
