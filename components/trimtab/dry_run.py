"""Makes a few episodes as a run would, with the model's chat template but without its weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from trimtab.build import Builder
from trimtab.callbacks import Callback
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.datasets.demonstrations import Demonstrations, LogCollector, collect_demonstrations
from trimtab.datasets.tasks import split_tasks
from trimtab.envs.checker import ScriptedActor, plausible_action, require_no_errors
from trimtab.envs.contract import temporary_env
from trimtab.episodes import Episode, StopReason, Task, ToolCall
from trimtab.errors import SettingsError
from trimtab.rollout.actors import ExpertActor, TeacherActor
from trimtab.rollout.source import ActorRequest


@dataclass(frozen=True)
class DryRun:
    """Plays episodes and reads logs for `trimtab doctor` and `trimtab check-env --show`."""

    build: Builder
    count: int
    """How many episodes to make."""
    mixture: Builder | None = None
    """The whole run, if `build` is one part of it. A new model's vocabulary covers all parts."""

    @classmethod
    def of(cls, build: Builder, part: str, count: int) -> Self:
        """Makes the dry run of one of `build.parts`."""
        return cls(build.parts[part], count, build if part else None)

    @cached_property
    def chat_tokenizer(self) -> ChatTokenizer:
        if self.mixture:
            return self.mixture.initial_chat_tokenizer().for_prompt(self.build.settings.prompt)
        return self.build.initial_chat_tokenizer()

    def scripted_episodes(self) -> list[Episode]:
        """Plays training tasks with random, well-formed replies in place of the policy's.

        Raises:
            TrimtabError: If an episode ends in an error, or no prompt fits the token limit.
        """
        settings = self.build.settings
        # The error itself says more than the share of episodes that had one.
        limits = settings.rollout.model_copy(update={"max_error_share": 1.0})
        source, asked = self.build.episode_source(limits=limits), list[ActorRequest]()

        def choose(request: ActorRequest) -> str | ToolCall:
            asked.append(request)
            return plausible_action(request)

        scripted = ScriptedActor(source.prompts.format, choose)
        actor = TeacherActor(scripted, self.chat_tokenizer, limits)
        episodes = require_no_errors(source.rollout(actor, self.tasks, 1, settings.seed))
        if not any(episode.turns for episode in episodes):
            reasons = {episode.stop_reason for episode in episodes}
            hint = " Raise rollout.max_prompt_tokens." * (StopReason.PROMPT_LIMIT in reasons)
            raise SettingsError(f"No episode got as far as a reply ({endings(episodes)}).{hint}")
        is_constrained = settings.cloning.source == "policy" and settings.cloning.constrained
        if is_constrained and not all(request.admissible for request in asked):
            raise SettingsError("collect.constrained is set, but an observation lists no actions.")
        return episodes

    def demonstrations(self, callback: Callback) -> Demonstrations | None:
        """Returns the first that `collect` would keep, or None if only a model could write them.

        Args:
            callback: Is told what is ignored or not trained in the logs that were read.

        Raises:
            TrimtabError: If none would be kept.
        """
        settings = self.build.settings.cloning
        if settings.source not in ("logs", "expert"):
            return None
        source = self.build.episode_source()
        if settings.logs:
            collector = LogCollector(
                settings, source.limits, source.prompts, self.chat_tokenizer, callback
            )
            return collector.collect(settings.logs.expanduser(), self.count)[0]
        expert = ExpertActor(self.chat_tokenizer, source.prompts.format, source.limits)
        once = settings.model_copy(update={"attempts": 1})
        return collect_demonstrations(source, expert, self.tasks, once, self.build.settings.seed)

    @cached_property
    def tasks(self) -> list[Task]:
        """The first training tasks."""
        sizes = {"train": self.count, "validation": 1, "test": 1}
        with temporary_env(self.build.make_env) as env:
            return split_tasks(env, self.build.settings.tasks.model_copy(update=sizes))["train"]


def endings(episodes: Sequence[Episode]) -> str:
    """Counts the episodes by why they ended, as in "3 done, 1 turn_limit"."""
    counts = Counter(episode.stop_reason for episode in episodes)
    return ", ".join(f"{count} {reason}" for reason, count in counts.most_common())
