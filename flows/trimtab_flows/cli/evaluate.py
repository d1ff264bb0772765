"""`trimtab evaluate`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trimtab.errors import DataError, SettingsError
from trimtab.progress import ProgressCallback
from trimtab.settings import load_settings, parse_yaml
from trimtab.stages.context import Context
from trimtab.workspace import Workspace
from trimtab_flows.cli.output import show_results


@contextmanager
def evaluation_context() -> Iterator[Context]:
    """Yields what a command needs to evaluate models on the current workspace's test tasks."""
    workspace = Workspace.current()
    # A run may be using the vLLM servers, and a model may have another architecture.
    settings = load_settings(workspace.params).with_local_sampler()
    if not workspace.tasks("test").exists():
        raise DataError("There are no test tasks yet. Make them: `trimtab run --until tasks`.")
    with ProgressCallback() as callback:
        context = Context("evaluate", workspace, settings, callback)
        with context.build:
            yield context


def main(model: str, as_json: bool, endpoint: str | None, options: list[str]) -> None:
    with evaluation_context() as context:
        if options and not endpoint:
            raise SettingsError("--option is for a model at an --endpoint.")
        fields = dict(map(_read_option, options))
        build, tasks = context.build, context.tasks("test")
        if endpoint:
            results = build.evaluate_endpoint(endpoint, model, fields, tasks)
        else:
            results = build.evaluate(build.policy(model), tasks, model)
    if as_json:
        print(json.dumps(results.summary() | build.versions(), indent=2))
    else:
        show_results({model: results.summary()})


def _read_option(option: str) -> tuple[str, Any]:
    key, equals, value = option.partition("=")
    if not equals:
        raise SettingsError(f"--option takes KEY=VALUE, as in max_tokens=512, not '{option}'.")
    return key, parse_yaml(value, f"--option {key}")
