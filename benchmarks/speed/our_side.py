"""Times whole iterations of Trimtab's RL loop, with its default engine and compute settings."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from speed.workloads import CLIP, KL, LEARNING_RATE, MODEL, WEIGHT_DECAY, Workload, reward, words
from trimtab import Environment, EnvSettings, Observation, Step, Task
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.episodes import Ids, Message, Row, episodes_of, turns_of
from trimtab.inference.local import local_sampler
from trimtab.models.policy import Policy
from trimtab.models.prefix_tree import PrefixTree
from trimtab.models.settings import ComputeSettings
from trimtab.rollout.scheduler import Rollouts
from trimtab.rollout.settings import RolloutSettings
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.engines.base import make_engine
from trimtab.training.learner import Learner
from trimtab.training.rl import RLTrainer
from trimtab.training.settings import CheckpointSettings, RLSettings
from trimtab.training.state import RLState
from trimtab.utils.runtime import keep_freed_memory


def spell(ids: Sequence[int]) -> str:
    return " ".join(map(str, ids))


class IdTokenizer(ChatTokenizer):
    """Text is ids in digits, with no template and no end token, so every length is exact."""

    def encode(self, text: str) -> Ids:
        return tuple(int(word) for word in text.split() if word.isdigit())

    def encode_prompt(self, messages: Sequence[Message], tools: Any = ()) -> Ids:
        return self.encode(" ".join(message["content"] for message in messages))

    def decode_reply(self, ids: Ids) -> str:
        return f"<action> {spell(ids)} </action>"


class Game(Environment):
    instructions = ""
    in_process = True

    def __init__(self, work: Workload) -> None:
        super().__init__(EnvSettings(name="game"))
        self._work, self._turns = work, 0

    def reset(self, task: Task, seed: int) -> Observation:
        return Observation(spell(self._work.opening(int(task.id))))

    def step(self, action: str) -> Step:
        self._turns += 1
        is_over, reply = self._turns == self._work.turns, list(map(int, action.split()))
        seen = Observation(spell(words(self._work.observation, reply)))
        return Step(seen, reward(reply) * is_over, done=is_over)


class CountingLearner(Learner):
    def update(self, batch: Any, *others: Any, **options: Any) -> Any:
        tokens = [turn.tokens for turn in turns_of(episodes_of(batch.kept))]
        LAST_ROWS[:] = [Row.of_turn(each.prompt, each.reply) for each in tokens]
        return super().update(batch, *others, **options)


LAST_ROWS: list[Row] = []


def measure(
    shape: dict[str, Any],
    iterations: int,
    compute: dict[str, Any] | None = None,
    architecture: dict[str, int] | None = None,
) -> dict[str, Any]:
    keep_freed_memory()  # As every stage does.
    work = Workload(**shape)
    prompt = PromptSettings(
        thinking=False, history="all" if work.history else 0, system=spell(work.system())
    )
    load = partial(_load, prompt, ComputeSettings(device="cpu", **compute or {}), architecture)
    policy, settings, state = load(), _settings(work), RLState(iteration=1)
    limits = RolloutSettings(
        max_turns=work.turns, max_prompt_tokens=8000, max_reply_tokens=work.reply
    )
    with tempfile.TemporaryDirectory() as folder:
        loop = RLTrainer(
            settings=settings,
            seed=0,
            limits=limits,
            state=state,
            source=Rollouts(partial(Game, work), prompt, limits),
            train_tasks=[Task(str(task), {}) for task in range(work.groups * iterations)],
            validation_tasks=[],
            chat_tokenizer=policy.chat_tokenizer,
            sampler=local_sampler(policy),
            learner=CountingLearner(
                make_engine(policy.logprob_model, settings), load().logprob_model
            ),
            checkpoints=Checkpoints(Path(folder), CheckpointSettings()),
            export=lambda _: None,
        )
        seconds, costs = [], []
        for _ in range(iterations):
            started = time.perf_counter()
            loop.step()
            seconds.append(time.perf_counter() - started)
            costs.append(needed(policy, LAST_ROWS))
    (sampled,), (trained,) = ({each[key] for each in state.records} for key in _COUNTS)
    assert all(record["optimizer_steps"] == 1 for record in state.records)
    return {
        "seconds": seconds,
        **{key: [each[key] for each in state.records] for key in _PHASES},
        **{key: [each[key] for each in costs] for key in costs[0]},
        **dict(zip(_COUNTS, (sampled, trained), strict=True)),
        "parameters": policy.model.num_parameters(),
    }


_COUNTS = ("tokens_sampled", "tokens_trained")
_PHASES = ("seconds_rollout", "seconds_scoring", "seconds_update")


def needed(policy: Policy, rows: Sequence[Row]) -> dict[str, int]:
    """The distinct tokens, and the operations of one forward pass over them."""
    tree, predictors, config = PrefixTree(), set[int](), policy.model.config
    for row in rows:
        path = tree.add(row.ids[:-1])
        predictors.update(path[at - 1] for at in row.trained_positions)
    seen = sum(sum(range(each.start + 1, len(each.path) + 1)) for each in tree.take_new())
    body = sum(each.numel() for each in policy.model.model.layers.parameters() if each.dim() == 2)
    head = config.vocab_size * config.hidden_size
    attention = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    operations = 2 * (body * len(tree) + head * len(predictors) + attention * seen)
    return {"tokens_distinct": len(tree), "keys_seen": seen, "forward_operations": operations}


def _load(
    prompt: PromptSettings, compute: ComputeSettings, architecture: dict[str, int] | None
) -> Policy:
    if architecture:
        model = LlamaForCausalLM(LlamaConfig(tie_word_embeddings=True, **architecture))
        policy = Policy.of(model, AutoTokenizer.from_pretrained(MODEL), prompt, compute)
    else:
        policy = Policy.load(MODEL, prompt, compute)
    chat_tokenizer = IdTokenizer(policy.chat_tokenizer.tokenizer, prompt)
    chat_tokenizer.stop_ids = frozenset()
    return replace(policy, chat_tokenizer=chat_tokenizer)


def _settings(work: Workload) -> RLSettings:
    """With history, TRL's GRPO. Without, SAMPO."""
    grpo = {
        "algorithm": "grpo",
        "unit": "trajectory",
        "loss": {"clip_low": CLIP, "clip_high": CLIP},
    }
    return RLSettings(
        **grpo if work.history else {"algorithm": "sampo"},
        filter={"name": "none"},
        kl={"coef": KL},
        entropy_coef=0,
        groups=work.groups,
        group_size=work.group_size,
        minibatch_rows=work.groups * work.group_size * work.turns,
        learning_rate=LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
    )
