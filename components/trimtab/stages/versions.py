"""Tracks which version of a stage made an output, and tells the user what was fixed since."""

from dataclasses import dataclass

from trimtab.utils.files import read_json, read_jsonl, write_json, write_jsonl
from trimtab.workspace import Workspace

_KEY = "stage_version"


@dataclass(frozen=True)
class StageVersion:
    """A stage's version. It is no part of a fingerprint, so raising it reruns nothing."""

    stored_in: str
    """The output that holds the number. Where possible, no training stage reads that file."""
    fixes: tuple[str, ...] = ()
    """One sentence for each fix that changed the stage's results, oldest first."""

    @property
    def number(self) -> int:
        return 1 + len(self.fixes)


_MODEL_FIXES = (
    "LoRA on the experts of a mixture was exported as random weights, the log-probs of a LongRoPE "
    "model depended on its batch, and Gemma 4's gradients were wrong with activation "
    "checkpointing. Other models are not affected."
)
_TASK_FIXES = (
    "A title above a CSV's header became the header, Parquet's binary text and padding were "
    "misread, a column named Type was ignored, and answers such as 'proof' were kept as tasks. "
    "A maths problem's id depended on how its accents were encoded."
)
_LOG_FIXES = (
    "Logged tool calls could lose their arguments or get each other's results, and marks such as "
    "`label: false` were ignored. Some cut-off replies were trained on, and a message's text "
    "blocks were joined without a line break."
)
_GRADING_FIXES = "The maths and SQL environments misgraded some numbers, percentages and units."
_CHAT_FIXES = (
    "Text that spelled a control token became that token, some chat templates lost the system "
    "message, the end of a turn or a second call, or showed the day's date, and a tool call that "
    "was broken or cut off could count as valid. Results that came in another order than their "
    "calls seemed swapped, and a reply with a call lost the white space after its reasoning."
)
_GUARD_FIXES = (
    "After a collapse that the entropy bonus caused, a rollback kept the bonus and lowered the "
    "rate, and a small drop at one validation could cause a rollback. Runs without a rollback "
    "are not affected."
)
_STATE_KEY_FIXES = (
    "GiGPO's step advantage joined different states in ALFWorld, WebShop, SQL, Gymnasium and "
    "OpenEnv, and kept equal ones apart with tools and agents. Other runs are not affected."
)

# To raise a stage's version, append a sentence to its `fixes`.
VERSIONS = {
    "tasks": StageVersion("data/tasks/test.jsonl", (_TASK_FIXES,)),
    "collect": StageVersion(
        "reports/collect.json", (f"{_LOG_FIXES} {_GRADING_FIXES} {_CHAT_FIXES}",)
    ),
    "validate_demos": StageVersion("reports/validation/demos/docs/stage.json"),
    "sft": StageVersion("models/sft/trimtab.json", (f"{_MODEL_FIXES} {_CHAT_FIXES}",)),
    "validate_rollouts": StageVersion(
        "reports/validation/rollouts/docs/stage.json", (_CHAT_FIXES,)
    ),
    "rl": StageVersion(
        "reports/rl_summary.json",
        (f"{_GRADING_FIXES} {_MODEL_FIXES} {_CHAT_FIXES}", _STATE_KEY_FIXES, _GUARD_FIXES),
    ),
    "evaluate": StageVersion("reports/evaluation.json", (f"{_GRADING_FIXES} {_CHAT_FIXES}",)),
}


def store_version(workspace: Workspace, stage: str, number: int) -> None:
    """Writes the version into the stage's outputs. Version 1 is not written."""
    if number == 1:
        return
    path = workspace.root / VERSIONS[stage].stored_in
    if path.suffix == ".jsonl":
        first, *rest = read_jsonl(path)
        write_jsonl(path, [first | {_KEY: number}, *rest])
    else:
        write_json(path, (read_json(path) if path.exists() else {}) | {_KEY: number})


def stored_version(workspace: Workspace, stage: str) -> int:
    """Returns the version of the stage that made the present outputs."""
    path = workspace.root / VERSIONS[stage].stored_in
    if not path.exists():
        return 1
    return int((read_jsonl(path)[0] if path.suffix == ".jsonl" else read_json(path)).get(_KEY, 1))


def take_upgrade_notice(workspace: Workspace, stage: str, how_to_redo: str) -> str | None:
    """Says what was fixed since the stage's outputs were made. Each notice is returned once."""
    current = VERSIONS[stage]
    if not current.fixes or (made_by := stored_version(workspace, stage)) >= current.number:
        return None
    shown = workspace.stage_records / f"{stage}.notice-{made_by}-{current.number}"
    if shown.exists():
        return None
    shown.parent.mkdir(parents=True, exist_ok=True)
    shown.touch()
    return "\n".join(
        [
            f"The outputs of {stage} were made by version {made_by} of that stage, and are kept. "
            f"This Trimtab has version {current.number}, with these fixes:",
            *(f"- {fix}" for fix in current.fixes[made_by - 1 :]),
            f"To redo the stage, {how_to_redo}.",
        ]
    )
