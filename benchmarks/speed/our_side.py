"""Times whole iterations of Trimtab's RL loop, with its default engine and compute settings."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedModel

from speed.random_models import DEVICE, random_qwen3, synchronize
from speed.workloads import CLIP, KL, LEARNING_RATE, MODEL, WEIGHT_DECAY, Workload, reward, words
from trimtab import Environment, EnvSettings, Observation, Step, Task
from trimtab.build import Builder
from trimtab.callbacks import MessageList
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.episodes import Group, Ids, Message, Row, episodes_of, turns_of
from trimtab.models.devices import DTYPES
from trimtab.models.policy import Policy
from trimtab.models.prefix_tree import PrefixTree
from trimtab.models.scratch import build_tokenizer
from trimtab.rollout.source import Actor, EpisodeSource
from trimtab.settings import Settings
from trimtab.utils.runtime import keep_freed_memory


def spell(ids: Sequence[int]) -> str:
    return " ".join(map(str, ids))


class IdTokenizer(ChatTokenizer):
    """Writes token ids as digits, with no template or end token, so every length is exact."""

    def encode(self, text: str) -> Ids:
        return tuple(int(word) for word in text.split() if word.isdigit())

    def encode_prompt(self, messages: Sequence[Message], tools: Any = ()) -> Ids:
        return self.encode(" ".join(message["content"] for message in messages))

    def decode_reply(self, ids: Ids) -> str:
        return f"<action> {spell(ids)} </action>"


class GameSettings(EnvSettings):
    work: Workload


class Game(Environment):
    """Gives observations of a fixed length, and a reward that is a hash of the last reply."""

    Settings = GameSettings
    instructions = ""
    in_process = True

    def __init__(self, settings: GameSettings) -> None:
        super().__init__(settings)
        self._work, self._turns = settings.work, 0

    def reset(self, task: Task, seed: int) -> Observation:
        return Observation(spell(self._work.opening(int(task.id))))

    def step(self, action: str) -> Step:
        self._turns += 1
        is_over, reply = self._turns == self._work.turns, list(map(int, action.split()))
        seen = Observation(spell(words(self._work.observation, reply)))
        return Step(seen, reward(reply) * is_over, done=is_over)


class RecordingSource(EpisodeSource):
    """Keeps the latest groups, so that their tokens can be counted outside the timed step."""

    def __init__(self, source: EpisodeSource) -> None:
        self._source = source
        self._groups: list[Group] = []

    def rollout(
        self, actor: Actor, tasks: Sequence[Task], group_size: int, seed: int
    ) -> list[Group]:
        self._groups = self._source.rollout(actor, tasks, group_size, seed)
        return self._groups

    def last_rows(self) -> list[Row]:
        tokens = [turn.tokens for turn in turns_of(episodes_of(self._groups))]
        return [Row.of_turn(each.prompt, each.reply) for each in tokens]


def measure(
    shape: dict[str, Any],
    iterations: int,
    compute: dict[str, Any] | None = None,
    architecture: dict[str, int] | None = None,
    qwen3: str | None = None,
    rl: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Returns the time and the operation counts of each iteration.

    Args:
        shape: The fields of a `Workload`.
        iterations: How many iterations to run.
        compute: Overrides keys of the `compute` section.
        architecture: The config of a random Llama to use in place of `MODEL`.
        qwen3: The size of a random Qwen3 to use in place of `MODEL`, on any GPU.
        rl: Overrides keys of the `rl` section.
    """
    started, device = time.perf_counter(), DEVICE if qwen3 else "cpu"
    if device == "cpu":
        keep_freed_memory()  # As every stage does.
    work = Workload(**shape)
    tasks = [Task(str(task), {}) for task in range(work.groups * iterations)]
    with tempfile.TemporaryDirectory() as folder:
        settings = _settings(work, {"device": device, **(compute or {})}, rl or {})
        build = Builder(settings, Path(folder), messages := MessageList())
        source = RecordingSource(build.episode_source())
        load, checkpoints = (
            partial(_load, build, architecture, qwen3),
            build.checkpoints("rl", build.state),
        )
        with build.rl_trainer(load, tasks, [], checkpoints, source=source) as trainer:
            state, model = trainer.state, trainer.learner.engine.logprob_model.model
            state.iteration = 1  # Iteration 0 would validate the initial policy.
            seconds, costs, start_up = [], [], time.perf_counter() - started
            for _ in range(iterations):
                started = time.perf_counter()
                trainer.step()
                synchronize()
                seconds.append(time.perf_counter() - started)
                costs.append(forward_costs(model, source.last_rows()))
    (sampled,), (trained,) = ({each[key] for each in state.records} for key in _COUNTS)
    assert rl or all(record["optimizer_steps"] == 1 for record in state.records)
    return {
        "seconds": seconds,
        **{key: [each[key] for each in state.records] for key in _PHASES},
        **{key: [each[key] for each in costs] for key in costs[0]},
        **dict(zip(_COUNTS, (sampled, trained), strict=True)),
        "parameters": model.num_parameters(),
        "tokens_per_pass": trainer.learner.engine.logprob_model.tokens_per_pass,
        "sampler_gap_mean": state.records[-1]["sampler_gap_mean"],
        "seconds_start_up": start_up,
        "messages": messages.texts,
    }


_COUNTS = ("tokens_sampled", "tokens_trained")
_PHASES = ("seconds_rollout", "seconds_scoring", "seconds_update")


def forward_costs(model: PreTrainedModel, rows: Sequence[Row]) -> dict[str, int]:
    """Counts the distinct tokens, and the operations of one forward pass over them."""
    tree, predictors, config = PrefixTree(), set[int](), model.config
    for row in rows:
        path = tree.add(row.ids[:-1])
        predictors.update(path[at - 1] for at in row.trained_positions)
    seen = sum(sum(range(each.start + 1, len(each.path) + 1)) for each in tree.take_new())
    layers = model.model.layers.named_parameters()
    body = sum(each.numel() for name, each in layers if each.dim() == 2 and "lora_" not in name)
    head = config.vocab_size * config.hidden_size
    attention = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    operations = 2 * (body * len(tree) + head * len(predictors) + attention * seen)
    return {
        "tokens_distinct": len(tree),
        "keys_seen": seen,
        "forward_operations": operations,
        "attention_operations": 2 * attention * seen,
    }


def _load(build: Builder, architecture: dict[str, int] | None, qwen3: str | None) -> Policy:
    prompt, compute = build.settings.prompt, build.compute
    if qwen3:
        model = random_qwen3(qwen3, DTYPES[compute.precision])
        policy = Policy.of(model, build_tokenizer(""), prompt, compute, build.callback)
    elif architecture:
        model = LlamaForCausalLM(LlamaConfig(tie_word_embeddings=True, **architecture))
        policy = Policy.of(model, AutoTokenizer.from_pretrained(MODEL), prompt, compute)
    else:
        policy = build.policy_from(MODEL)
    chat_tokenizer = IdTokenizer(policy.chat_tokenizer.tokenizer, prompt)
    chat_tokenizer.stop_ids = frozenset()
    return replace(policy, chat_tokenizer=chat_tokenizer)


def _settings(work: Workload, compute: dict[str, Any], changes: dict[str, Any]) -> Settings:
    """A workload with history runs GRPO as TRL does, and one without runs SAMPO."""
    grpo = {
        "algorithm": "grpo",
        "unit": "trajectory",
        "loss": {"clip_low": CLIP, "clip_high": CLIP},
    }
    rl = (grpo if work.history else {"algorithm": "sampo"}) | {
        "filter": {"name": "none"},
        "kl": {"coef": KL},
        "entropy_coef": 0,
        "groups": work.groups,
        "group_size": work.group_size,
        "minibatch_rows": work.groups * work.group_size * work.turns,
        "learning_rate": LEARNING_RATE,
        "weight_decay": WEIGHT_DECAY,
    }
    history = "all" if work.history else 0
    return Settings(
        model={"name": MODEL},
        env={"name": f"{__name__}:Game", "work": work},
        prompt={"thinking": False, "history": history, "system": spell(work.system())},
        rollout={
            "max_turns": work.turns,
            "max_prompt_tokens": 8000,
            "max_reply_tokens": work.reply,
        },
        rl=rl | changes,
        compute=compute,
    )
