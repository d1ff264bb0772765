"""What `trimtab doctor` and `trimtab check-env --show` find by playing episodes."""

import json
import re

import pytest

from helpers import ROOT, make_policy
from servers import completion, serving
from trimtab.datasets.storage import read_episodes
from trimtab.settings import load_settings
from trimtab.stages.context import Context
from trimtab.workspace import Workspace
from workspaces import call_here, edit, refusal_here, run_stages

GUESS = (ROOT / "examples/guess.py").read_text()
SECTIONS = "prompt rewards tasks validate_demos sft validate_rollouts rl evaluate"
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}[assistant]{% endif %}"
LOGS = {"source": "logs", "logs": "logs.jsonl"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("trimtab.doctor.Doctor._check_mlflow", lambda _: "is slow to create")
    params = {name: {} for name in SECTIONS.split()} | {
        "seed": 0,
        "model": {"name": "model"},
        "env": {"name": "mine.py:Guess"},
        "rollout": {"max_turns": 6, "max_reply_tokens": 64},
        "collect": {"source": "expert", "tasks": 8, "attempts": 1},
        "workers": {"enabled": False},
    }
    (tmp_path / "params.yaml").write_text(json.dumps(params))
    (tmp_path / "mine.py").write_text(GUESS + "def broken(task, episode): return task.data['x']\n")
    policy = make_policy()
    policy.model.save_pretrained(tmp_path / "model")
    policy.chat_tokenizer.tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text(TEMPLATE)
    return tmp_path


def write_logs(folder, *replies):
    chats = (
        [{"role": "user", "content": f"Game {at}"}, {"role": "assistant", "content": reply}]
        for at, reply in enumerate(replies)
    )
    (folder / "logs.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))


def failures(folder):
    return re.findall(r"^FAILED (.*)", refusal_here(folder, "doctor"), re.MULTILINE)


def test_a_sound_workspace_passes_with_the_length_of_its_prompts(folder):
    output = call_here(folder, "doctor").output
    assert re.search(r"episodes: random replies gave 8 turn_limit; .* \d+ of the 1,024", output)
    assert "demonstrations: the first few gave 8 kept" in output


@pytest.mark.parametrize(
    ("file", "old", "new", "found"),
    [
        ("mine.py", '["secret"]', '["typo"]', "episodes: .*KeyError: 'typo'"),
        ("mine.py", "action.isdecimal()", "action.typo()", "episodes: .*AttributeError"),
        ("mine.py", "def expert_action", "def other", "demonstrations: .*has no expert"),
        ("mine.py", "success=True", "success=False", "demonstrations: .*8 failed"),
        ("model/chat_template.jinja", "[assistant]", "{{ a.b.c }}", "episodes: .*template"),
    ],
)
def test_code_or_a_template_that_fails_only_in_an_episode_is_found(folder, file, old, new, found):
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    (failure,) = failures(folder)
    assert re.match(found, failure)


@pytest.mark.parametrize(
    ("section", "values", "found"),
    [
        ("rewards", {"a": {"function": "mine.py:broken"}}, "episodes: .*KeyError: 'x'"),
        ("rollout", {"max_prompt_tokens": 10}, "episodes: .*Raise rollout.max_prompt_tokens"),
        ("collect", {"source": "policy", "constrained": True}, "episodes: collect.constrained"),
        ("collect", LOGS, r"demonstrations: No episode was kept \(2 bad_format\)"),
        ("rl", {"lora": {"targets": ["typo"]}}, "model: rl.lora.targets: .* 'typo'"),
    ],
)
def test_settings_that_fail_only_in_a_stage_are_found(folder, section, values, found):
    write_logs(folder, "no tags", "none here")
    edit(folder, section, **values)
    (failure,) = failures(folder)
    assert re.match(found, failure)


def test_a_model_folder_without_weights_is_found(folder):
    (folder / "model/model.safetensors").unlink()
    assert failures(folder) == ["model: model has no weights (*.safetensors or *.bin)."]


def test_a_judge_and_a_teacher_are_asked_by_the_doctor_and_not_for_show(folder):
    answers = {"judge": (401, {}), "teacher": (404, {})}
    with serving(lambda request: answers[request.body["model"]]) as server:
        edit(folder, "endpoints", judge={"url": server.url}, teacher={"url": server.url})
        edit(folder, "rewards", kind={"judge": {"model": "judge", "prompt": "Kind?"}})
        edit(folder, "collect", source="teacher", teacher={"model": "teacher"})
        assert "Random replies stand in" in call_here(folder, "check-env", "--show").output
        assert not server.requests
        assert "episodes: endpoints.judge answered 401" in failures(folder)[0]
        answers["judge"] = completion("Score: 5")
        assert "demonstrations: endpoints.teacher answered 404" in failures(folder)[0]
        answers["teacher"] = completion("OK")
        assert "teacher answers" in call_here(folder, "doctor").output


def test_show_marks_exactly_the_tokens_that_sft_trains_on(folder, monkeypatch):
    write_logs(folder, "no tags", *(f"<think></think><action>{n}</action>" for n in range(30)))
    edit(folder, "collect", **LOGS)
    shown = call_here(folder, "check-env", "--show", "2").stdout
    run_stages(folder, "tasks", "collect")
    monkeypatch.chdir(folder)
    build = Context("sft", Workspace(folder), load_settings(folder / "params.yaml")).build
    decode = build.base_policy().chat_tokenizer.tokenizer.decode
    first = [each.turns[0].tokens for each in read_episodes(Workspace(folder).demos)][:2]
    assert shown.count("=== Task") == 2
    assert all(f"{decode(each.prompt)}⟦{decode(each.reply)}⟧" in shown for each in first)
    assert "[user]Game 1" in shown
    assert "at least 1" in refusal_here(folder, "check-env", "--show", "0")


def test_both_checks_say_how_the_tasks_and_the_first_logs_were_read(folder):
    rows = "".join(f"{n},{n}\n" for n in range(1, 80))
    (folder / "tasks.csv").write_text(f"Export,\ntop,secret\n{rows}")
    (folder / "mine.py").write_text(re.sub(r"(task\.data\[.*?\])", r"int(\1)", GUESS))
    edit(folder, "env", tasks="tasks.csv")
    edit(folder, "collect", **LOGS)
    logs = [
        {"prompt": f"Game {n}", "completion": "<think></think><action>1</action>", "by": "me"}
        for n in range(30)
    ]
    outcomes = {"success": False}, {"success": True}, {"score": 2}
    logs[:1] = [logs[0] | outcome for outcome in outcomes]
    (folder / "logs.jsonl").write_text("\n".join(map(json.dumps, logs)))
    doctor = call_here(folder, "doctor").output
    shown = call_here(folder, "check-env", "--show", "2").output
    for output in (doctor, shown):
        assert "Skipped the titles above it" in output
        assert "tasks.csv has the fields 'top', 'secret'." in output
        assert "Ignored these fields of logs.jsonl: by." in output
    # Of the three twins, the first that passes the filters is kept.
    assert "8 kept, 1 failed, 1 duplicate" in doctor
    assert re.findall(r"=== Task .*, line (\d+)", shown) == ["2", "4"]


def test_a_run_refuses_wrong_lora_targets_before_its_first_stage(folder):
    edit(folder, "rl", lora={"targets": ["q_proj"]})
    call_here(folder, "stage", "fingerprint")
    edit(folder, "rl", lora={"targets": ["typo"]})
    for _ in range(2):
        assert "rl.lora.targets" in refusal_here(folder, "stage", "fingerprint")
