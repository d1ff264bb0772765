"""The course of one episode, as a generator that yields whatever it must wait for."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

from trimtab.chat.prompts import PromptBuilder, PromptObservation
from trimtab.envs.contract import Observation, Step
from trimtab.episodes import Episode, StopReason, Task, Turn
from trimtab.errors import EpisodeError
from trimtab.rollout.env_runner import Call, Outcome
from trimtab.rollout.rewards import add_rewards
from trimtab.rollout.settings import RolloutSettings
from trimtab.rollout.source import ActorRequest, Reply
from trimtab.utils.hashing import derive_seed, digest

Script = Generator[Call | ActorRequest, Any, Episode]
"""It is sent each answer. An EpisodeError is thrown into it."""


@dataclass(frozen=True)
class EpisodeConfig:
    prompts: PromptBuilder
    limits: RolloutSettings
    fixed_actions: tuple[str, ...] | None
    has_reward_functions: bool


class Play:
    def __init__(
        self, rules: EpisodeConfig, task: Task, seed: int, number: int, advised: bool
    ) -> None:
        self._rules, self._task, self._advised = rules, task, advised
        self._seed, self._number = seed, number
        self._turns: list[Turn] = []
        self._last = Step(Observation(""))

    def script(self) -> Script:
        try:
            episode = self._episode((yield from self._take_turns()))
            is_rewarded = self._rules.has_reward_functions and episode.turns
            return add_rewards(episode, (yield Call("finish", (episode if is_rewarded else None,))))
        except EpisodeError as error:
            return self._episode(StopReason.ERROR, str(error))

    def _take_turns(self) -> Generator[Call | ActorRequest, Any, StopReason]:
        prompts, limits = self._rules.prompts, self._rules.limits
        seen: Observation = yield Call("reset", (self._task, self._seed))
        scene, state = (
            PromptObservation(seen.text, seen.actions, seen.goal),
            seen.state_key or seen.text,
        )
        actions_left = limits.max_actions
        while len(self._turns) < limits.max_turns and actions_left != 0:
            request = self._request(scene)
            if self._advised:
                request = replace(request, expert_action=(yield Call("expert_action")))
            reply: Reply | StopReason = yield request
            if isinstance(reply, StopReason):
                return reply
            parsed = prompts.format.parse(reply.text)
            parsed = replace(
                parsed, actions=parsed.actions[:actions_left], calls=parsed.calls[:actions_left]
            )
            turn = _unplayed_turn(request, scene.text, state, reply)
            self._turns.append(turn)  # Now, so that its tokens are accounted for after an error.
            outcome: Outcome = yield Call("act", (parsed, prompts.settings.actions_per_turn > 1))
            self._turns[-1] = replace(
                turn,
                actions=tuple(outcome.actions),
                rewards=outcome.rewards,
                valid=parsed.well_formed and outcome.admissible,
            )
            self._last = outcome.last
            if outcome.last.done:
                return StopReason.VOID if outcome.last.void else StopReason.DONE
            scene, state = self._after(outcome, scene, state)
            actions_left = actions_left and actions_left - len(outcome.actions)
        return StopReason.TURN_LIMIT

    def _request(self, scene: PromptObservation) -> ActorRequest:
        rules = self._rules
        return ActorRequest(
            messages=rules.prompts.messages(self._turns, scene),
            tools=rules.prompts.tools,
            admissible=rules.fixed_actions if scene.actions is None else scene.actions,
            seed=derive_seed(self._seed, self._number, len(self._turns)),
            group=self._seed,
        )

    def _after(
        self, outcome: Outcome, before: PromptObservation, state: str
    ) -> tuple[PromptObservation, str]:
        seen = outcome.last.observation
        text = "\n".join(outcome.results) if outcome.results else seen.text
        scene = PromptObservation(
            text, seen.actions, seen.goal or before.goal, tuple(outcome.results)
        )
        # A tool's result, such as "OK", is no picture of the state: only the way there names it.
        is_picture = self._rules.prompts.settings.format == "tags"
        key = text if is_picture else digest([state, outcome.actions, text])
        return scene, seen.state_key or key

    def _episode(self, stop_reason: StopReason, error: str | None = None) -> Episode:
        last, turns = self._last, self._turns
        if stop_reason is StopReason.VOID:
            turns = [replace(turn, train=False) for turn in turns]
        score = sum(turn.reward for turn in turns) if last.score is None else last.score
        return Episode(self._task.id, tuple(turns), stop_reason, last.success, score, error)


def _unplayed_turn(request: ActorRequest, observation: str, state: str, reply: Reply) -> Turn:
    return Turn(
        messages=request.messages,
        observation=observation,
        state_key=state,
        reply=reply.text,
        actions=(),
        rewards={},
        valid=False,
        stop_reason=reply.stop_reason,
        tokens=reply.tokens,
        policy_version=reply.policy_version,
        tools=request.tools,
    )
