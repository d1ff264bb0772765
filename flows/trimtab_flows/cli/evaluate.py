"""`trimtab evaluate`."""

import json
from typing import Any

from trimtab.errors import DataError, SettingsError
from trimtab.progress import ProgressCallback
from trimtab.settings import load_settings, parse_yaml
from trimtab.stages.context import Context
from trimtab.workspace import Workspace
from trimtab_flows.cli.output import show_results


def main(model: str, as_json: bool, endpoint: str | None, options: list[str]) -> None:
    workspace = Workspace.current()
    settings = load_settings(workspace.params)
    if not workspace.tasks("test").exists():
        raise DataError("There are no test tasks yet. Make them: `trimtab run --until tasks`.")
    if options and not endpoint:
        raise SettingsError("--option is for a model at an --endpoint.")
    fields = dict(map(_read_option, options))

    with ProgressCallback() as callback:
        # A run may be using the vLLM servers, and MODEL may have another architecture.
        context = Context("evaluate", workspace, settings.with_local_sampler(), callback)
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
