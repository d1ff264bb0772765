"""`trimtab evaluate`."""

import json

from trimtab.errors import DataError
from trimtab.rollout.settings import SamplerSettings
from trimtab.settings import load_settings
from trimtab.stages.context import Context
from trimtab.workspace import Workspace
from trimtab_flows.terminal import TerminalReporter, show_results


def main(model: str, as_json: bool) -> None:
    workspace = Workspace.current()
    settings = load_settings(workspace.params)
    if not workspace.tasks("test").exists():
        raise DataError("There are no test tasks yet. Make them: `trimtab run --until tasks`.")
    from trimtab.stages.evaluate import play_test_tasks, versions
    from trimtab.stages.models import load_model
    from trimtab.stages.sampling import Sampling

    # A run may be using the servers, and MODEL may be of another kind than theirs.
    settings = settings.model_copy(update={"sampler": SamplerSettings()})
    with TerminalReporter() as reporter:
        context = Context("evaluate", workspace, settings, reporter)
        policy = load_model(context, model)
        summary = play_test_tasks(context, Sampling(context), policy, model).summary()
    if as_json:
        print(json.dumps(summary | versions(context), indent=2))
    else:
        show_results({model: summary})
